#pragma once

#include <absl/container/fixed_array.h>

namespace sparsekv {

// Room for one row's floats, not cleared. All but very wide rows fit on the stack.
using Scratch = absl::FixedArray<float, 256>;

}  // namespace sparsekv
