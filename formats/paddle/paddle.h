// PaddlePaddle's checkpoints. docs/migration.md describes them.
#pragma once

#include "formats/tables/table_file.h"
#include "formats/text/line_reader.h"

namespace sparsekv {

// By its name: any directory, or one file of a sparse table.
bool LooksLikePaddle(const std::string& path);
// `path` is one file, a table's directory, or a checkpoint with one table of the kind wanted.
ReaderOr ReadPaddle(const std::string& path, const FileOptions& options);
WriterOr WritePaddle(const std::string& path, const VariableSpec& spec, const FileOptions& options);

// Whether MemorySparseTable has this rule, with the same state.
bool IsPaddleRule(const Optimizer& optimizer);

// The rest is for paddle_*.cc.

// The vectors that CommonSparseTable and LargeScaleKV keep for Adam, beside "Param".
inline constexpr std::array<std::string_view, 2> kMoments{"Moment1", "Moment2"};

inline FileContents ContentsFor(uint32_t dim, bool adam) {
  const VariableSpec spec{dim, adam ? Optimizer(Adam()) : SGD()};
  return adam ? FileContents{ColumnsOf(spec), spec} : FileContents::OfWeights(dim);
}

// A table in text files of one row a line.
class PaddleTextReader : public TableReader {
 public:
  explicit PaddleTextReader(std::vector<std::string> paths) : paths_(std::move(paths)) {}

  Status Read(FileRows& rows) final;
  std::string Where(uint64_t place) const final;
  double share_read() const final;

 protected:
  // Appends one row, or none.
  virtual Status Take(std::string_view line, FileRows& rows) = 0;

  // The next line that is not blank. False at the end.
  StatusOr<bool> Next(std::string_view& line);
  std::string Here() const { return Where(place_); }
  void Rewind();
  // Fills the columns [first, end) from the front of `values`, which must have enough.
  Status PutFloats(Fields& values, size_t first, size_t end, FileRows& rows) const;
  static Status PutTally(std::string_view field, size_t column, FileRows& rows);
  static Status PutAge(std::string_view field, size_t column, FileRows& rows);

  std::vector<std::string_view> words_;

 private:
  const std::vector<std::string> paths_;
  size_t opened_ = 0;
  std::optional<LineReader> lines_;
  uint64_t place_ = 0;
};

// Where a MemorySparseTable's line has each column, among ColumnsOf(spec).
struct SparseColumns {
  explicit SparseColumns(const VariableSpec& spec);

  std::vector<Column> all;
  // The embedding's state is [1, embed_state), and the first weight's [embed_state, show).
  size_t embed_state = 0;
  size_t show = 0;  // Followed by click, age and extended.
  // Values after the key.
  size_t short_width = 0;
  size_t long_width = 0;
};

ReaderOr ReadPaddleSparse(std::vector<std::string> paths, const FileOptions& options);
ReaderOr ReadPaddleDense(std::vector<std::string> paths);
ReaderOr ReadPaddleCommon(std::vector<std::string> paths);
ReaderOr ReadPaddleKv(const std::vector<std::string>& paths, const FileOptions& options);

}  // namespace sparsekv
