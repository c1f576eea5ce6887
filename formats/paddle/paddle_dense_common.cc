// Reads the text files of Paddle's MemoryDenseTable and CommonSparseTable.
#include <absl/strings/str_split.h>

#include <algorithm>
#include <array>

#include "formats/paddle/paddle.h"

namespace sparsekv {
namespace {

// MemoryDenseTable has one element on each line: "w" alone, "w m v" under adam, or "w 0 d2sum g2sum
// moment" under adam_d2sum.
class DenseReader final : public PaddleTextReader {
 public:
  using PaddleTextReader::PaddleTextReader;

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
    contents_ = {.columns = ColumnsOf(spec),
                 .spec = spec,
                 .dense = true,
                 .description = "Paddle's MemoryDenseTable"};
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

// A line of CommonSparseTable has the key; then optionally its count, its unseen days and whether
// it is admitted; and then all its vectors' values, joined by commas. The .meta file beside it
// gives the vectors' names and sizes.
class CommonReader final : public PaddleTextReader {
 public:
  using PaddleTextReader::PaddleTextReader;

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
    contents_.description = "Paddle's CommonSparseTable";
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
  std::vector<size_t> starts_;  // Where each float column starts among a line's values.
};

}  // namespace

ReaderOr ReadPaddleDense(PaddleFiles files) {
  auto reader = std::make_unique<DenseReader>(std::move(files));
  RETURN_IF_ERROR(reader->Start());
  return reader;
}

ReaderOr ReadPaddleCommon(PaddleFiles files) {
  const Path meta = Path(files.paths[0]).replace_extension(".meta");
  auto reader = std::make_unique<CommonReader>(std::move(files));
  RETURN_IF_ERROR(reader->Start(meta));
  return reader;
}

}  // namespace sparsekv
