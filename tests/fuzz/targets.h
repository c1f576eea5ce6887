// Each parser as a function of bytes. It may refuse them, and must not crash, hang or hoard memory.
#pragma once

#include <map>

#include "base/files.h"

namespace sparsekv {

struct FuzzTarget {
  Status (*run)(std::string_view data);
  // Sound inputs to start from.
  std::vector<std::string> (*seeds)();
};

const std::map<std::string, FuzzTarget>& FuzzTargets();

}  // namespace sparsekv
