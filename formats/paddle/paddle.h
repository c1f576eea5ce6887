// Reads and writes PaddlePaddle's checkpoints. docs/migration.md describes them.
#pragma once

#include "formats/paddle/shard_check.h"
#include "formats/tables/table_file.h"
#include "formats/text/line_reader.h"

namespace sparsekv {

// True for any directory, and for a file that is named as Paddle names those of a sparse table.
bool LooksLikePaddle(const std::string& path);
// `path` is one file, a table's directory, or a checkpoint with one table of the kind wanted.
ReaderOr ReadPaddle(const std::string& path, const FileOptions& options);
WriterOr WritePaddle(const std::string& path, const VariableSpec& spec, const FileOptions& options);

// Whether Paddle's MemorySparseTable has this optimizer (a "rule" to Paddle), with the same state.
bool IsPaddleRule(const Optimizer& optimizer);

// Everything below is only for the files in this folder.

// The vectors that CommonSparseTable and LargeScaleKV keep for Adam, beside "Param".
inline constexpr std::array<std::string_view, 2> kMoments{"Moment1", "Moment2"};

// The contents of a table that has weights alone, or weights and Adam's moments.
inline FileContents ContentsFor(uint32_t dim, bool adam) {
  const VariableSpec spec{dim, adam ? Optimizer(Adam()) : SGD()};
  return adam ? FileContents{ColumnsOf(spec), spec} : FileContents::OfWeights(dim);
}

// The text files of one table.
struct PaddleFiles {
  std::vector<std::string> paths;
  // The paths are in the order of their shards, and the reader must check that none is missing
  // after the last.
  bool may_lack_last = false;
};

// The base of the readers of tables that are text files with one row on each line.
class PaddleTextReader : public TableReader {
 public:
  explicit PaddleTextReader(PaddleFiles files) : paths_(std::move(files.paths)) {
    if (files.may_lack_last) shards_.emplace(paths_.size());
  }

  Status Read(FileRows& rows) final;
  std::string Where(uint64_t place) const final;
  double share_read() const final;

 protected:
  // Parses a line, and appends its row to `rows`. It may skip the line instead.
  virtual Status Take(std::string_view line, FileRows& rows) = 0;

  // Gets the next line that is not blank, from any of the files. Returns false after the last file.
  StatusOr<bool> Next(std::string_view& line);
  std::string Here() const { return Where(place_); }
  void Rewind();
  // Parses values from the front of `values` into the columns [first, end), and removes them from
  // `values`. The caller must check that there are enough.
  Status PutFloats(Fields& values, size_t first, size_t end, FileRows& rows) const;
  static Status PutTally(std::string_view field, size_t column, FileRows& rows);
  static Status PutAge(std::string_view field, size_t column, FileRows& rows);

  std::vector<std::string_view> words_;

 private:
  Status CheckComplete() const;

  const std::vector<std::string> paths_;
  std::optional<ShardCheck> shards_;
  size_t opened_ = 0;  // How many of `paths_` have been opened.
  std::optional<LineReader> lines_;
  uint64_t place_ = 0;  // The file's index in the high bits, and the line number in the low ones.
};

// Relates a line of a MemorySparseTable to the columns of a click-through spec.
struct SparseColumns {
  explicit SparseColumns(const VariableSpec& spec);

  std::vector<Column> all;  // ColumnsOf(spec).
  // Indexes into `all`. Column 0 is the weights. Columns [1, embed_state) are the optimizer's state
  // for the embedding, and [embed_state, show) are its state for the first weight.
  size_t embed_state = 0;
  size_t show = 0;  // Click, age and extended come next, in that order.
  // How many values follow the key on a line: without the embedding, and with it.
  size_t short_width = 0;
  size_t long_width = 0;
};

ReaderOr ReadPaddleSparse(PaddleFiles files, const FileOptions& options);
ReaderOr ReadPaddleDense(PaddleFiles files);
ReaderOr ReadPaddleCommon(PaddleFiles files);
ReaderOr ReadPaddleKv(const std::vector<std::string>& paths, const FileOptions& options);

}  // namespace sparsekv
