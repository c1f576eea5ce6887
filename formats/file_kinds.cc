#include "formats/file_kinds.h"

#include "formats/paddle/paddle.h"
#include "formats/tables/names.h"
#include "formats/tables/part_folder.h"

namespace sparsekv {
namespace {

using std::string_view_literals::operator""sv;

bool IsPaddle(FileKind kind) {
  return kind == FileKind::kPaddle || kind == FileKind::kPaddleDouble ||
         kind == FileKind::kPaddleDense || kind == FileKind::kPaddleCommon ||
         kind == FileKind::kPaddleKv;
}

// Recognizes a binary format by its first bytes. Returns kDetect for any other file, which ReadText
// then examines.
StatusOr<FileKind> KindOfContent(Input& input) {
  ASSIGN_OR_RETURN(const std::string_view start, input.Peek(256 * kKiB));
  if (start.starts_with(kNpyMagic)) return FileKind::kNpy;
  if (start.size() > 8 && start.substr(4, 5) == "\0\0\0\0{"sv) return FileKind::kSafetensors;
  if (start.starts_with("\0\0\0\0"sv)) return FileKind::kPaddleKv;
  if (start.starts_with("PAR1\x15")) return NeedsPython(input.name(), "Parquet");
  if (start.starts_with("PK\3\4")) return FileKind::kNpz;
  if (start.starts_with("\x80\x02\x8a\x0al\xfc\x9c"))
    return NeedsPython(input.name(), "a file of torch.save's");
  if (start.starts_with("\xba\x16\x4f\x2f"))
    return InvalidArgument("{} is a whole fastText model; load its .vec file", input.name());
  // zstd, xz and bzip2.
  for (const auto magic : {"\x28\xb5\x2f\xfd"sv, "\xfd\x37zXZ"sv, "BZh91AY"sv}) {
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
  if (extension == ".parquet") return NeedsPython(path, "Parquet");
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

bool IsText(FileKind kind) {
  return kind == FileKind::kDetect || kind == FileKind::kCsv || kind == FileKind::kTsv ||
         kind == FileKind::kWord2Vec || kind == FileKind::kGlove;
}

ReaderOr OpenPart(Input input, const FileOptions& options) {
  ASSIGN_OR_RETURN(const FileKind found, KindOfContent(input));
  if (!IsText(found) || !IsText(options.kind))
    return InvalidArgument("{}: the parts of a folder must be text or Parquet", input.name());
  return ReadText(std::move(input), options);
}

ReaderOr OpenTable(const std::string& path, FileOptions options) {
  if (IsPaddle(options.kind)) return ReadPaddle(path, options);
  ASSIGN_OR_RETURN(std::vector<std::string> parts, ListParts(path));
  if (parts.empty() && options.kind == FileKind::kDetect && LooksLikePaddle(path))
    return ReadPaddle(path, options);
  if (options.paddle_shards)
    return InvalidArgument("{} is not a Paddle checkpoint, so --shards does not apply", path);
  if (!parts.empty())
    return ReadParts(std::move(parts),
                     [options](Input input) { return OpenPart(std::move(input), options); });
  ASSIGN_OR_RETURN(Input input, Input::Open(path));
  if (options.kind == FileKind::kDetect) {
    ASSIGN_OR_RETURN(options.kind, KindOfContent(input));
  }
  if (IsText(options.kind)) return ReadText(std::move(input), options);
  switch (options.kind) {
    case FileKind::kNpy:
      return ReadNpy(std::move(input), options);
    case FileKind::kNpz:
      return ReadNpz(input, options);
    case FileKind::kSafetensors:
      return ReadSafetensors(std::move(input), options);
    case FileKind::kWord2VecBinary:
      return ReadWord2VecBinary(std::move(input), options);
    case FileKind::kPaddleKv:
      return ReadPaddle(path, options);
    default:
      return InvalidArgument("that format can only be written");
  }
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
                                                     {"npz", FileKind::kNpz},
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
  ASSIGN_OR_RETURN(std::unique_ptr<TableReader> reader, OpenTable(path, options));
  if (!options.names.empty()) return WithNames(std::move(reader), path, options);
  const FileContents& contents = reader->contents();
  if (options.keys == KeyKind::kText && contents.keys != FileKeys::kTexts) {
    return InvalidArgument("{} has no texts for --keys text to hash ({}); {}", path,
                           contents.description,
                           contents.keys == FileKeys::kNone
                               ? "give each row's text with --names"
                               : "its keys are integers, and --names is for a file without keys");
  }
  if (options.keep_first && contents.keys == FileKeys::kNone)
    return InvalidArgument("{} has no keys, so --keep-first does not apply", path);
  return reader;
}

WriterOr OpenWriter(const std::string& path, const VariableSpec& spec, const FileOptions& options) {
  RETURN_IF_ERROR(CheckLocalPath(path));
  FileOptions chosen = options;
  if (chosen.kind == FileKind::kDetect) {
    ASSIGN_OR_RETURN(chosen.kind, KindOfName(path));
  }
  if (IsPaddle(chosen.kind) && chosen.kind != FileKind::kPaddle)
    return InvalidArgument("that format of Paddle's can only be read; \"paddle\" can be written");
  if (chosen.kind == FileKind::kPaddle ? !options.names.empty() : options.paddle_shards.has_value())
    return InvalidArgument("{} does not apply to this format",
                           IsPaddle(chosen.kind) ? "--names" : "--shards");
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
