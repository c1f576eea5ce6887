// Works out the layout of a text file of vectors from its first lines.
#pragma once

#include "formats/tables/key_choice.h"
#include "formats/text/csv_reader.h"

namespace sparsekv {

struct TextLayout {
  Dialect dialect;
  size_t lines_above = 0;        // How many lines to skip: any titles, and the header.
  std::optional<uint64_t> rows;  // The number of rows, if a word2vec header gives it.
  size_t width = 0;              // The number of fields in a row.
  bool width_seen = false;       // Whether one of the first rows has exactly that many.
  KeyChoice columns;
  uint64_t dim = 0;
};

// Only previews the lines.
StatusOr<TextLayout> FindLayout(LineReader& lines, const FileOptions& options);

// Whether the word, which comes just before a row's values in a file with spaces, ends a name of
// several words. If not, it is taken for a value too many. `counted` says that a header gives the
// width, and `confirmed` that some rows bear the header out.
bool EndsName(std::string_view word, bool counted, bool confirmed);

}  // namespace sparsekv
