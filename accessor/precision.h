// Converts between float32 and the types that weights are stored and sent in. The results have the
// same bits on every CPU. Values beyond a type's range are clamped to it.
#pragma once

#include <span>

#include "sparsekv/spec.h"

namespace sparsekv {

constexpr size_t SizeOf(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kInt8 ? 1 : 2;
}
// An int8 row's scale follows its weights, at this offset.
constexpr size_t ScaleOffset(size_t dim) { return (dim + 3) / 4 * 4; }
// The bytes that one row's weights take, with their scale if they have one.
constexpr size_t StoredBytes(DType dtype, size_t dim) {
  return dtype == DType::kInt8 ? ScaleOffset(dim) + sizeof(float) : dim * SizeOf(dtype);
}
float LargestValue(DType dtype);

// For Widen, Narrow and NarrowSums, the byte pointer must be aligned for `dtype`. In int8, Widen
// and Narrow take one whole row.
void Widen(DType dtype, const std::byte* stored, std::span<float> out);
// The same for many rows, each of StoredBytes.
void WidenRows(DType dtype, const std::byte* stored, size_t dim, std::span<float> out);
// Rounds to the nearest value, with ties to even.
void Narrow(DType dtype, std::span<const float> values, std::byte* out);

// The seed for rounding one row at random in one write. Each weight's random number comes from
// `bits` and the weight's index in the row, which starts at `first_column`.
struct Dither {
  uint64_t bits = 0;
  uint32_t first_column = 0;
};

// Stochastic rounding: stores each values[i] + changes[i] as the half-precision value just below or
// just above it, with odds that make the mean exact. The result is clamped to `low` and `high`,
// which `dtype` must represent exactly.
void NarrowSums(DType dtype, std::span<const float> values, const float* changes, Dither dither,
                float low, float high, std::byte* out);

}  // namespace sparsekv
