// Arithmetic on float arrays, with the CPU's widest vectors.
#pragma once

#include <cstddef>
#include <span>

namespace sparsekv {

bool AllFinite(std::span<const float> values);

// sums[i] += terms[i]
void AddTo(float* sums, const float* terms, size_t count);

}  // namespace sparsekv
