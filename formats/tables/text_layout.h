// Tells from its first lines how a text file of vectors is laid out.
#pragma once

#include "formats/tables/table_file.h"

namespace sparsekv {

inline constexpr size_t kLayoutLines = 100;

struct TextLayout {
  char delimiter = ' ';
  size_t lines_above = 0;  // Titles and the header.
  uint64_t dim = 0;
  std::optional<uint64_t> rows;  // If a word2vec header gives them.
  size_t key_field = 0;
  bool has_index = false;  // The first field is a data frame's row number.
};

// An error begins with the line.
StatusOr<TextLayout> FindLayout(std::span<const std::string> lines, const FileOptions& options);

// Without the empty ones at the end, which spreadsheets add.
Fields Filled(Fields fields);

}  // namespace sparsekv
