// Temporary space for one row's floats.
#pragma once

#include <absl/container/fixed_array.h>

namespace sparsekv {

// Uninitialized. Up to 256 floats fit on the stack, and wider rows use the heap.
using Scratch = absl::FixedArray<float, 256>;

}  // namespace sparsekv
