// Reads a file of names, such as a vocabulary, and gives them to the rows of a table.
#pragma once

#include "formats/tables/table_file.h"
#include "formats/text/line_reader.h"

namespace sparsekv {

// Each line that is not blank is one name, with any quotes and leading spaces that it has.
class NameReader {
 public:
  static StatusOr<NameReader> Open(const std::string& path);

  // Returns false at the end of the file. `name` is valid until the next call.
  StatusOr<bool> Next(std::string_view& name);
  uint64_t count() const { return count_; }
  LineReader& lines() { return lines_; }
  const LineReader& lines() const { return lines_; }

 private:
  explicit NameReader(LineReader lines) : lines_(std::move(lines)) {}

  LineReader lines_;
  uint64_t count_ = 0;
};

// Gives row i of `table` the i-th name in `options.names` as its key. If the table has keys of its
// own, as a dump with names has, they must be the same.
ReaderOr WithNames(std::unique_ptr<TableReader> table, const std::string& path,
                   const FileOptions& options);

}  // namespace sparsekv
