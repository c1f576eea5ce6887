// Reads one value from a column of any type, for the commands that print or compare rows.
#pragma once

#include "base/bytes.h"
#include "formats/text/fields.h"

namespace sparsekv {

// `values` holds the column for one or more rows. `index` counts single values, not rows.
inline double ValueAt(const Column& column, Bytes values, size_t index) {
  if (column.type == ColumnType::kFloat32) return LoadUnaligned<float>(&values[index * 4]);
  if (column.type == ColumnType::kFloat64) return LoadUnaligned<double>(&values[index * 8]);
  return static_cast<double>(LoadUnaligned<int64_t>(&values[index * 8]));
}

inline std::string TextAt(const Column& column, Bytes values, size_t index) {
  const double value = ValueAt(column, values, index);
  if (column.type != ColumnType::kFloat32) return fmt::format("{}", value);
  std::string text;
  AppendFloat(static_cast<float>(value), text);
  return text;
}

}  // namespace sparsekv
