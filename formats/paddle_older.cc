// MemoryDenseTable, CommonSparseTable and LargeScaleKV.
#include <absl/strings/str_split.h>

#include <algorithm>
#include <array>

#include "formats/paddle.h"
#include "formats/tensors.h"

namespace sparsekv {
namespace {

// The vectors that both sparse tables keep for Adam, beside "Param".
constexpr std::array<std::string_view, 2> kMoments{"Moment1", "Moment2"};

FileContents ContentsFor(uint32_t dim, bool adam) {
  const VariableSpec spec{dim, adam ? Optimizer(Adam()) : SGD()};
  return adam ? FileContents{ColumnsOf(spec), spec} : FileContents::OfWeights(dim);
}

// One element a line: w, or w m v for adam, or w 0 d2sum g2sum moment for adam_d2sum.
class DenseReader final : public PartsReader {
 public:
  using PartsReader::PartsReader;

  Status Start() {
    std::string_view line;
    ASSIGN_OR_RETURN(const bool more, Next(line));
    if (!more) return InvalidArgument("{}: the table is empty", Here());
    SplitWords(line, words_);
    width_ = words_.size();
    if (width_ != 1 && width_ != 3 && width_ != 5)
      return InvalidArgument("{}: a dense table's line has 1, 3 or 5 values, not {}", Here(),
                             width_);
    const VariableSpec spec{.dim = 1,
                            .optimizer = width_ == 1   ? SGD()
                                         : width_ == 3 ? Optimizer(Adam())
                                                       : AdamD2Sum(),
                            .shape = Shape{1}};
    contents_ = {.columns = ColumnsOf(spec), .spec = spec, .dense = true};
    Rewind();
    return OkStatus();
  }

 private:
  Status Take(std::string_view line, FileRows& rows) override {
    SplitWords(line, words_);
    if (words_.size() != width_)
      return InvalidArgument("it has {} values, and {} are expected", words_.size(), width_);
    if (width_ == 5) words_.erase(words_.begin() + 1);
    rows.keys.push_back(next_++);
    Fields values = words_;
    return PutFloats(values, 0, contents_.columns.size(), rows);
  }

  size_t width_ = 0;
  Key next_ = 0;
};

// A line has the key; perhaps its count, unseen days and whether it is admitted; and its vectors,
// joined by commas. A file beside it names them.
class CommonReader final : public PartsReader {
 public:
  using PartsReader::PartsReader;

  Status Start(const Path& meta) {
    ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(meta));
    std::vector<std::string> names;
    std::vector<std::string> dims;
    for (std::string_view line;;) {
      ASSIGN_OR_RETURN(const bool more, lines.Next(line));
      if (!more) break;
      const std::string value(Trim(line.substr(line.find('=') + 1)));
      if (line.starts_with("row_names=")) names = absl::StrSplit(value, ',');
      if (line.starts_with("row_dims=")) dims = absl::StrSplit(value, ',');
    }
    std::map<std::string_view, std::pair<size_t, uint64_t>> vectors;
    for (size_t i = 0; i < names.size() && names.size() == dims.size(); ++i) {
      const uint64_t dim = ParseCount(dims[i]).value_or(0);
      RETURN_IF_ERROR(WithContext(CheckWidth(dim), meta.native()));
      vectors[names[i]] = {std::exchange(width_, width_ + dim), dim};
    }
    if (!vectors.contains("Param"))
      return InvalidArgument("{} needs row_names with Param, and as many row_dims", meta.native());
    const auto [start, dim] = vectors["Param"];
    const bool adam = std::ranges::all_of(
        kMoments, [&, dim = dim](const auto& moment) { return vectors[moment].second == dim; });
    contents_ = ContentsFor(dim, adam);
    starts_ = {start};
    for (size_t i = 0; adam && i < kMoments.size(); ++i)
      starts_.push_back(vectors[kMoments[i]].first);
    contents_.columns.push_back({std::string(kCount), ColumnType::kFloat64, 1});
    contents_.columns.push_back({std::string(kAge), ColumnType::kInt64, 1});
    return OkStatus();
  }

 private:
  Status Take(std::string_view line, FileRows& rows) override {
    SplitWords(line, words_);
    if (words_.size() != 2 && words_.size() != 5)
      return InvalidArgument("it has {} columns, and 2 or 5 are expected", words_.size());
    const bool counted = words_.size() == 5;
    if (counted && words_[3] == "0") return OkStatus();
    const std::optional<Key> key = ParseId(words_[0]);
    if (!key) return InvalidArgument("the key {} is not a 64-bit integer", Excerpt(words_[0]));
    rows.keys.push_back(*key);
    RETURN_IF_ERROR(PutTally(counted ? words_[1] : "1", starts_.size(), rows));
    RETURN_IF_ERROR(PutAge(counted ? words_[2] : "0", starts_.size() + 1, rows));
    std::vector<std::string_view> all;
    for (const auto value : absl::StrSplit(
             absl::string_view(words_.back().data(), words_.back().size()), ',', absl::SkipEmpty()))
      all.emplace_back(value.data(), value.size());
    if (all.size() != width_)
      return InvalidArgument("it has {} values, and {} are expected", all.size(), width_);
    for (size_t column = 0; column < starts_.size(); ++column) {
      Fields values = Fields(all).subspan(starts_[column]);
      RETURN_IF_ERROR(PutFloats(values, column, column + 1, rows));
    }
    return OkStatus();
  }

  size_t width_ = 0;
  std::vector<size_t> starts_;  // Of each float column, among a line's values.
};

// Protobuf's TensorDesc: field 1 is the type, and field 2 each dimension.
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

// SelectedRows: a version, the ids after their count, a height, a version, and the values after
// their description.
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

ReaderOr ReadPaddleDense(std::vector<std::string> paths) {
  auto reader = std::make_unique<DenseReader>(std::move(paths));
  RETURN_IF_ERROR(reader->Start());
  return reader;
}

ReaderOr ReadPaddleCommon(std::vector<std::string> paths) {
  const Path meta = Path(paths[0]).replace_extension(".meta");
  auto reader = std::make_unique<CommonReader>(std::move(paths));
  RETURN_IF_ERROR(reader->Start(meta));
  return reader;
}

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
  return ReadTensors(first.first, std::move(columns), ContentsFor(first.second.width(), adam));
}

}  // namespace sparsekv
