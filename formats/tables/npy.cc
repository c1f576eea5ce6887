// Reads and writes NumPy's files. The weights are in NAME.npy, and their keys in NAME.keys.npy.
#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include "formats/tables/tensors.h"

namespace sparsekv {
namespace {

constexpr size_t kPrefixBytes = 12;
constexpr size_t kMaxTextLength = 64 * kKiB;
constexpr size_t kAlignment = 64;

std::string KeysPath(std::string path) {
  const bool packed = LowerCase(path).ends_with(".gz");
  if (packed) path.resize(path.size() - 3);
  if (LowerCase(path).ends_with(".npy")) path.resize(path.size() - 4);
  return path + (packed ? ".keys.npy.gz" : ".keys.npy");
}

// `header` is a Python dict literal with its spaces removed. Returns the value of the entry `name`:
// the text after `open`, up to the first of the characters in `close`.
std::optional<std::string> Setting(const std::string& header, std::string_view name,
                                   std::string_view open, std::string_view close) {
  const std::string start = fmt::format("'{}':{}", name, open);
  const size_t begin = header.find(start);
  const size_t end =
      begin == std::string::npos ? begin : header.find_first_of(close, begin + start.size());
  if (end == std::string::npos) return std::nullopt;
  return header.substr(begin + start.size(), end - begin - start.size());
}

Status ParseType(const std::string& type, Tensor& tensor) {
  const std::map<std::string, Element> elements{{"<f2", Element::kF16}, {"<f4", Element::kF32},
                                                {"<f8", Element::kF64}, {"<i4", Element::kI32},
                                                {"<u4", Element::kU32}, {"<i8", Element::kI64},
                                                {"<u8", Element::kI64}};
  if (elements.contains(type)) {
    tensor.element = elements.at(type);
    return OkStatus();
  }
  if (type == "|O")
    return InvalidArgument("it has pickled objects; save it after astype(str) or astype(float)");
  const bool unicode = type.starts_with("<U");
  const uint64_t length =
      unicode || type.starts_with("|S") ? ParseCount(type.substr(2)).value_or(0) : 0;
  if (length == 0 || length > kMaxTextLength) {
    return InvalidArgument(
        "its type is {}; weights must be little-endian floats, and keys integers of 32 or 64 bits "
        "or texts of up to {} characters",
        Excerpt(type), kMaxTextLength);
  }
  tensor.element = unicode ? Element::kUtf32 : Element::kBytes;
  tensor.text_bytes = length * (unicode ? 4 : 1);
  return OkStatus();
}

Status ParseDictionary(std::string header, Tensor& tensor) {
  std::erase(header, ' ');
  std::ranges::replace(header, '"', '\'');
  const auto type = Setting(header, "descr", "'", "'");
  const auto order = Setting(header, "fortran_order", "", ",}");
  const auto shape = Setting(header, "shape", "(", ")");
  if (!type || !shape || (order != "True" && order != "False"))
    return InvalidArgument("its header does not describe a plain array");
  tensor.column_major = order == "True";
  for (const std::string& size :
       std::vector<std::string>(absl::StrSplit(*shape, absl::ByAnyChar(",L"), absl::SkipEmpty()))) {
    const std::optional<uint64_t> count = ParseCount(size);
    if (!count || tensor.shape.size() == 32)
      return InvalidArgument("its shape {} is malformed", Excerpt(*shape));
    tensor.shape.push_back(*count);
  }
  return ParseType(*type, tensor);
}

StatusOr<Tensor> OpenArray(Input input, const Path& scratch) {
  Tensor tensor{input.name()};
  ASSIGN_OR_RETURN(const std::string_view start, input.Peek(kMaxNpyHeaderBytes));
  RETURN_IF_ERROR(ParseNpyHeader(start, tensor));
  ASSIGN_OR_RETURN(tensor.file, OpenForSeeking(std::move(input), scratch));
  ASSIGN_OR_RETURN(const uint64_t end, tensor.End());
  if (end != tensor.file->size())
    return InvalidArgument("{} has {} bytes after its array", tensor.name,
                           tensor.file->size() - end);
  return tensor;
}

StatusOr<std::unique_ptr<Output>> StartArray(const std::string& path, std::string_view type,
                                             const Shape& shape) {
  std::string header = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                   type, fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  header.append(-(header.size() + 11) % kAlignment, ' ').append("\n");
  const std::array<uint16_t, 2> version_and_length{1, static_cast<uint16_t>(header.size())};
  ASSIGN_OR_RETURN(auto output, Output::Open(path));
  RETURN_IF_ERROR(
      output->Write(fmt::format("{}{}{}", kNpyMagic, AsText(BytesOf(version_and_length)), header)));
  return output;
}

class NpyWriter final : public TensorWriter {
 public:
  NpyWriter(std::string path, uint32_t dim, const Path& scratch)
      : TensorWriter(dim, scratch), path_(std::move(path)) {}

  Status Finish() override {
    ASSIGN_OR_RETURN(const auto keys, StartArray(KeysPath(path_), "<i8", {rows()}));
    ASSIGN_OR_RETURN(const auto weights, StartArray(path_, "<f4", {rows(), dim_}));
    RETURN_IF_ERROR(keys->Write(keys_));
    RETURN_IF_ERROR(weights->Write(weights_));
    RETURN_IF_ERROR(keys->Finish());
    return weights->Finish();
  }

 private:
  const std::string path_;
};

}  // namespace

Status ParseNpyHeader(std::string_view start, Tensor& tensor) {
  if (start.size() < kPrefixBytes || !start.starts_with(kNpyMagic) || start[6] < 1 || start[6] > 3)
    return InvalidArgument("{} is not a .npy file of version 1 to 3", tensor.name);
  const size_t prefix = start[6] == 1 ? 10 : kPrefixBytes;
  const size_t length = start[6] == 1 ? LoadUnaligned<uint16_t>(&AsBytes(start)[8])
                                      : LoadUnaligned<uint32_t>(&AsBytes(start)[8]);
  tensor.offset = prefix + length;
  if (tensor.offset > start.size())
    return InvalidArgument("{}: its header is cut short, or too long", tensor.name);
  return WithContext(ParseDictionary(std::string(start.substr(prefix, length)), tensor),
                     tensor.name);
}

ReaderOr ReadNpy(Input input, const FileOptions& options) {
  const bool wants_keys = options.key_column != kNoKeyColumn;
  if (wants_keys || !options.source.empty())
    RETURN_IF_ERROR(CheckNoChoice(options, input.name(), "a single array"));
  std::optional<Tensor> keys;
  // Look for the keys' file with and without .gz, since the user may have compressed only one of
  // the two. If the weights' file is a symbolic link, also look beside its target.
  const std::string beside = KeysPath(input.name());
  const std::string other =
      beside.ends_with(".gz") ? beside.substr(0, beside.size() - 3) : beside + ".gz";
  std::error_code ignored;
  const std::string beside_target = KeysPath(std::filesystem::canonical(input.name(), ignored));
  for (const std::string& path : {beside, other, beside_target}) {
    if (keys || !wants_keys || !input.regular() || !Files().Exists(path).value_or(false)) continue;
    ASSIGN_OR_RETURN(Input file, Input::Open(path));
    ASSIGN_OR_RETURN(keys, OpenArray(std::move(file), options.scratch));
  }
  ASSIGN_OR_RETURN(Tensor weights, OpenArray(std::move(input), options.scratch));
  const FileContents contents{.description =
                                  keys ? "npy, keys from " + keys->name : "npy, no keys"};
  return ReadTensors(std::move(keys), {std::move(weights)}, contents, options.key_kind());
}

WriterOr WriteNpy(const std::string& path, uint32_t dim, const FileOptions& options) {
  if (IsStream(path))
    return InvalidArgument(
        "npy needs a second file for the keys; safetensors can go through a pipe");
  return std::make_unique<NpyWriter>(path, dim, options.scratch);
}

Status WriteDenseNpy(const std::string& path, const Shape& shape, std::span<const float> values) {
  ASSIGN_OR_RETURN(const auto output, StartArray(path, "<f4", shape));
  RETURN_IF_ERROR(output->Write(AsText(std::as_bytes(values))));
  return output->Finish();
}

}  // namespace sparsekv
