// Reads Paddle's LargeScaleKV, which has one binary SelectedRows file for the weights ("Param"),
// and one for each vector of optimizer state.
#include <algorithm>
#include <array>

#include "formats/paddle/paddle.h"
#include "formats/tables/tensors.h"

namespace sparsekv {
namespace {

// Parses Paddle's TensorDesc, a protobuf message made only of varints. Field 1 (tag 8) is the
// element type, and field 2 (tag 16) repeats for each dimension.
Status ParseTensorDesc(Bytes bytes, Tensor& tensor) {
  std::vector<uint64_t> numbers(1);
  for (int shift = 0; const std::byte byte : bytes) {
    numbers.back() |= static_cast<uint64_t>(byte & std::byte{0x7f}) << std::min(shift, 63);
    shift = byte < std::byte{0x80} ? 0 : shift + 7;
    if (shift == 0) numbers.push_back(0);
  }
  const std::map<uint64_t, Element> elements{
      {4, Element::kF16}, {5, Element::kF32}, {6, Element::kF64}};
  if (numbers.size() != 7 || numbers[0] != 8 || numbers[2] != 16 || numbers[4] != 16 ||
      !elements.contains(numbers[1]))
    return InvalidArgument("{} does not hold a matrix of floats", tensor.name);
  tensor.element = elements.at(numbers[1]);
  tensor.shape = {numbers[3], numbers[5]};
  return OkStatus();
}

// Returns the ids and the values of a SelectedRows file. The file has, in order: a version, the
// number of ids, the ids, a height, another version, a TensorDesc with its length, and the values.
StatusOr<std::pair<Tensor, Tensor>> OpenSelectedRows(const std::string& path, const Path& scratch) {
  ASSIGN_OR_RETURN(Input input, Input::Open(path));
  ASSIGN_OR_RETURN(const std::shared_ptr<const InputFile> file,
                   OpenForSeeking(std::move(input), scratch));
  const Status malformed = InvalidArgument("{} is not a SelectedRows file of Paddle's", path);
  std::array<std::byte, 16> head{};
  if (!file->Read(0, head).ok() || LoadUnaligned<uint32_t>(head.data()) != 0) return malformed;
  const Tensor ids{path, file, 12, Element::kI64, {LoadUnaligned<uint64_t>(&head[4])}};
  const StatusOr<uint64_t> end = ids.End();
  if (!end.ok() || !file->Read(*end, head).ok() || LoadUnaligned<uint32_t>(&head[8]) != 0)
    return malformed;
  std::vector<std::byte> description(std::min(LoadUnaligned<uint32_t>(&head[12]), 64U));
  if (!file->Read(*end + head.size(), description).ok()) return malformed;
  Tensor values{path, file, *end + head.size() + description.size()};
  RETURN_IF_ERROR(ParseTensorDesc(description, values));
  return std::pair(ids, values);
}

Status CheckSameIds(const Tensor& a, const Tensor& b) {
  std::array<std::vector<std::byte>, 2> runs;
  bool same = a.rows() == b.rows();
  for (uint64_t done = 0; same && done < a.rows() * sizeof(Key); done += kMiB) {
    for (size_t i = 0; i < 2; ++i) {
      runs[i].resize(std::min(kMiB, a.rows() * sizeof(Key) - done));
      RETURN_IF_ERROR((i == 0 ? a : b).file->Read(a.offset + done, runs[i]));
    }
    same = runs[0] == runs[1];
  }
  return same ? OkStatus() : InvalidArgument("{} and {} have different ids", a.name, b.name);
}

}  // namespace

ReaderOr ReadPaddleKv(const std::vector<std::string>& paths, const FileOptions& options) {
  const Path param = paths[0];
  ASSIGN_OR_RETURN(const auto first, OpenSelectedRows(param, options.scratch));
  RETURN_IF_ERROR(WithContext(CheckWidth(first.second.width()), param.native()));
  const bool adam =
      param.filename() == "Param" && std::ranges::all_of(kMoments, [&](const auto& moment) {
        return Files().Exists(param.parent_path() / moment).value_or(false);
      });
  std::vector<Tensor> columns{first.second};
  for (size_t i = 0; adam && i < kMoments.size(); ++i) {
    ASSIGN_OR_RETURN(const auto moment,
                     OpenSelectedRows(param.parent_path() / kMoments[i], options.scratch));
    RETURN_IF_ERROR(CheckSameIds(first.first, moment.first));
    columns.push_back(moment.second);
  }
  FileContents contents = ContentsFor(first.second.width(), adam);
  contents.description = "Paddle's LargeScaleKV";
  return ReadTensors(first.first, std::move(columns), std::move(contents));
}

}  // namespace sparsekv
