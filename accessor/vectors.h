// Arithmetic on float arrays, with the CPU's widest vectors.
#pragma once

#include <cstddef>
#include <span>

namespace sparsekv {

bool AllFinite(std::span<const float> values);

float Dot(const float* x, const float* y, size_t count);

// sums[i] += terms[i]
void AddTo(float* sums, const float* terms, size_t count);

// out[i] = a * x[i] + b * y[i]. `out` may be either input.
void Combine(float a, const float* x, float b, const float* y, std::span<float> out);

void Fill(std::span<float> values, float value);

void Divide(std::span<float> values, float divisor);

void Clamp(std::span<float> values, float low, float high);

// Replaces infinities with the largest float of the same sign, and NaN with the lowest float.
void Saturate(std::span<float> values);

}  // namespace sparsekv
