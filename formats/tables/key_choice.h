// Decides where a file's keys and weights are. Every format with columns or named arrays asks here,
// including those that the Python package reads, so that they all follow one rule.
#pragma once

#include "formats/tables/table_file.h"

namespace sparsekv {

// Whether a column of this name holds keys, as "word", "item_id" and "movieId" do.
bool IsKeyName(std::string_view name);

// The indexes of the chosen columns or arrays.
struct KeyChoice {
  std::optional<size_t> key;     // Unset if the file has no keys.
  std::vector<size_t> weights;   // In the order of the row, which need not be the file's.
  bool one_vector = false;       // The only column in `weights` has a whole row in each field.
  std::string description = {};  // For FileContents::description, after the format.
};

struct ColumnSample {
  std::string name;
  std::vector<std::string> values;  // From the first rows.
};

// Without `named`, the file has no header, and the names are ignored.
StatusOr<KeyChoice> ChooseColumns(std::span<const ColumnSample> columns, bool named,
                                  const FileOptions& options);

struct ArrayInfo {
  std::string name;
  Shape shape;
  bool floats = false;
};

StatusOr<KeyChoice> ChooseArrays(std::span<const ArrayInfo> arrays, const FileOptions& options);

}  // namespace sparsekv
