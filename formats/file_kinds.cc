#include "formats/file_kinds.h"

#include "formats/paddle/paddle.h"

namespace sparsekv {
namespace {

using std::string_view_literals::operator""sv;

bool IsPaddle(FileKind kind) {
  return kind == FileKind::kPaddle || kind == FileKind::kPaddleDouble ||
         kind == FileKind::kPaddleDense || kind == FileKind::kPaddleCommon ||
         kind == FileKind::kPaddleKv;
}

Status UseParquetFromPython(std::string_view name) {
  return InvalidArgument(
      "{}: Parquet needs the Python package; see Store.load_file and Variable.dump", name);
}

// Recognizes a binary format by its first bytes. Returns kDetect for any other file, which ReadText
// then examines.
StatusOr<FileKind> KindOfContent(Input& input) {
  ASSIGN_OR_RETURN(const std::string_view start, input.Peek(256 * kKiB));
  if (start.starts_with(kNpyMagic)) return FileKind::kNpy;
  if (start.size() > 8 && start.substr(4, 5) == "\0\0\0\0{"sv) return FileKind::kSafetensors;
  if (start.starts_with("\0\0\0\0"sv)) return FileKind::kPaddleKv;
  if (start.starts_with("PAR1\x15")) return UseParquetFromPython(input.name());
  if (start.starts_with("\xba\x16\x4f\x2f"))
    return InvalidArgument("{} is a whole fastText model; load its .vec file", input.name());
  // zip, zstd, xz and bzip2.
  for (const auto magic : {"PK\3\4"sv, "\x28\xb5\x2f\xfd"sv, "\xfd\x37zXZ"sv, "BZh91AY"sv}) {
    if (start.starts_with(magic))
      return InvalidArgument("{} is packed, and not with gzip; unpack it first", input.name());
  }
  return IsWord2VecBinary(start) ? FileKind::kWord2VecBinary : FileKind::kDetect;
}

StatusOr<FileKind> KindOfName(const std::string& path) {
  if (path == "-") return FileKind::kCsv;
  Path name = LowerCase(Path(path).filename().native());
  if (name.extension() == ".gz") name = name.stem();
  const std::string extension = name.extension();
  if (extension == ".parquet") return UseParquetFromPython(path);
  if (extension == ".txt" && name.native().find("glove") != std::string::npos)
    return FileKind::kGlove;
  const std::map<std::string, FileKind> kinds{{".csv", FileKind::kCsv},
                                              {".tsv", FileKind::kTsv},
                                              {".txt", FileKind::kWord2Vec},
                                              {".vec", FileKind::kWord2Vec},
                                              {".bin", FileKind::kWord2VecBinary},
                                              {".npy", FileKind::kNpy},
                                              {".safetensors", FileKind::kSafetensors}};
  if (const auto kind = kinds.find(extension); kind != kinds.end()) return kind->second;
  return InvalidArgument(
      "{}: end the name in .csv, .tsv, .txt, .vec, .bin, .npy or .safetensors, or give --format",
      path);
}

}  // namespace

const std::map<std::string, FileKind>& FileKinds() {
  static const std::map<std::string, FileKind> kinds{{"csv", FileKind::kCsv},
                                                     {"tsv", FileKind::kTsv},
                                                     {"word2vec", FileKind::kWord2Vec},
                                                     {"fasttext", FileKind::kWord2Vec},
                                                     {"glove", FileKind::kGlove},
                                                     {"word2vec-binary", FileKind::kWord2VecBinary},
                                                     {"npy", FileKind::kNpy},
                                                     {"safetensors", FileKind::kSafetensors},
                                                     {"paddle", FileKind::kPaddle},
                                                     {"paddle-double", FileKind::kPaddleDouble},
                                                     {"paddle-dense", FileKind::kPaddleDense},
                                                     {"paddle-common", FileKind::kPaddleCommon},
                                                     {"paddle-kv", FileKind::kPaddleKv}};
  return kinds;
}

ReaderOr OpenReader(const std::string& path, const FileOptions& options) {
  RETURN_IF_ERROR(CheckLocalPath(path));
  FileOptions chosen = options;
  if (IsPaddle(options.kind) || (options.kind == FileKind::kDetect && LooksLikePaddle(path)))
    return ReadPaddle(path, options);
  ASSIGN_OR_RETURN(Input input, Input::Open(path));
  if (chosen.kind == FileKind::kDetect) {
    ASSIGN_OR_RETURN(chosen.kind, KindOfContent(input));
  }
  switch (chosen.kind) {
    case FileKind::kNpy:
      return ReadNpy(std::move(input), chosen);
    case FileKind::kSafetensors:
      return ReadSafetensors(std::move(input), chosen);
    case FileKind::kWord2VecBinary:
      return ReadWord2VecBinary(std::move(input), chosen);
    case FileKind::kPaddleKv:
      return ReadPaddle(path, chosen);
    case FileKind::kDetect:  // Text, whose layout ReadText works out.
    case FileKind::kCsv:
    case FileKind::kTsv:
    case FileKind::kWord2Vec:
    case FileKind::kGlove:
      return ReadText(std::move(input), chosen);
    default:
      return InvalidArgument("that format can only be written");
  }
}

WriterOr OpenWriter(const std::string& path, const VariableSpec& spec, const FileOptions& options) {
  RETURN_IF_ERROR(CheckLocalPath(path));
  FileOptions chosen = options;
  if (chosen.kind == FileKind::kDetect) {
    ASSIGN_OR_RETURN(chosen.kind, KindOfName(path));
  }
  if (IsPaddle(chosen.kind) && chosen.kind != FileKind::kPaddle)
    return InvalidArgument("that format of Paddle's can only be read; \"paddle\" can be written");
  switch (chosen.kind) {
    case FileKind::kNpy:
      return WriteNpy(path, spec.dim, chosen);
    case FileKind::kSafetensors:
      return WriteSafetensors(path, spec.dim, chosen);
    case FileKind::kPaddle:
      return WritePaddle(path, spec, chosen);
    case FileKind::kCsv:
    case FileKind::kTsv:
    case FileKind::kWord2Vec:
    case FileKind::kGlove:
    case FileKind::kWord2VecBinary:
      return WriteText(path, spec.dim, chosen);
    default:
      return InvalidArgument("that format can only be read");
  }
}

}  // namespace sparsekv
