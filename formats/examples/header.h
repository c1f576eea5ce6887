// Finds the delimiter and the columns' names of a CSV or Criteo file of examples.
#pragma once

#include "formats/examples/examples.h"
#include "formats/text/csv_reader.h"

namespace sparsekv {

struct ExampleHeader {
  char delimiter = ',';
  size_t lines_above = 0;  // How many lines to skip: any titles, and the header.
  bool in_file = false;    // Whether the file has a header.
  bool criteo = false;
  // From the header or the options. Without either, they are "0", "1", "2"...
  std::vector<std::string> names;
};

StatusOr<ExampleHeader> FindHeader(std::span<const std::string> first_lines,
                                   const std::string& path, const DataOptions& options);

}  // namespace sparsekv
