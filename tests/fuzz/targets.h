// The fuzz targets: each parser as a function of bytes. A target may refuse its input, but must not
// crash, hang or use unbounded memory.
#pragma once

#include <map>

#include "base/files.h"

namespace sparsekv {

struct FuzzTarget {
  Status (*run)(std::string_view data);
  // Valid inputs for the fuzzer to start from.
  std::vector<std::string> (*seeds)();
};

const std::map<std::string, FuzzTarget>& FuzzTargets();

}  // namespace sparsekv
