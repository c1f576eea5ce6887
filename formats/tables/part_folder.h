// Reads a table that Spark or Hadoop wrote as a folder of parts.
#pragma once

#include <functional>

#include "formats/tables/table_file.h"

namespace sparsekv {

// The paths of the parts, in order. Empty if `path` is not such a folder.
StatusOr<std::vector<std::string>> ListParts(const std::string& path);

// `open` gives the reader of one part, whose places must be line numbers.
ReaderOr ReadParts(std::vector<std::string> paths, std::function<ReaderOr(Input)> open);

}  // namespace sparsekv
