// Float32 to and from the types that weights are stored and sent in. The results have the same
// bits on every CPU, and values beyond a type's range become its largest.
#pragma once

#include <span>

#include "sparsekv/spec.h"

namespace sparsekv {

constexpr size_t SizeOf(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }
float LargestValue(DType dtype);

// The bytes of these three are aligned for `dtype`.
void Widen(DType dtype, const std::byte* stored, std::span<float> out);
// To the nearest value, and ties to even.
void Narrow(DType dtype, std::span<const float> values, std::byte* out);

// The random bits of one row in one write. Each weight draws from them by its place in the row.
struct Dither {
  uint64_t bits = 0;
  uint32_t first_column = 0;
};

// Stores each values[i] + changes[i] as one of its two neighbours in a half-precision `dtype`, with
// odds that make the mean exact. Then it clamps to `low` and `high`, which `dtype` must hold.
void NarrowSums(DType dtype, std::span<const float> values, const float* changes, Dither dither,
                float low, float high, std::byte* out);

}  // namespace sparsekv
