// Works out the layout of a text file of vectors from its first lines.
#pragma once

#include "formats/tables/table_file.h"

namespace sparsekv {

inline constexpr size_t kLayoutLines = 100;

struct TextLayout {
  char delimiter = ' ';
  size_t lines_above = 0;  // How many lines to skip: any titles, and the header.
  uint64_t dim = 0;
  std::optional<uint64_t> rows;  // The number of rows, if a word2vec header gives it.
  size_t key_field = 0;
  bool has_index = false;  // The first field is a data frame's row number.
};

// An error's message starts with "line N", so that the caller can put the file's name before it.
StatusOr<TextLayout> FindLayout(std::span<const std::string> lines, const FileOptions& options);

// Drops the empty fields at the end, which spreadsheets add.
Fields WithoutTrailingBlanks(Fields fields);

}  // namespace sparsekv
