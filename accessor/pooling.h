// Weighted sums of bags of rows, and their gradients.
#pragma once

#include <cstdint>
#include <span>

#include "base/status.h"

namespace sparsekv {

struct Bags {
  // Bag i has the rows [bounds[i], bounds[i + 1]). The first bound is 0, and the last is the number
  // of rows.
  std::span<const int64_t> bounds;
  std::span<const float> weights;  // One for each row, or none.
  size_t dim = 0;
  bool mean = false;
};

// Fails unless the bounds and the weights fit this many rows.
Status CheckBags(const Bags& bags, size_t rows);

// Every array has `dim` floats for each row or each bag. An empty bag gives zeros.
Status Pool(const Bags& bags, std::span<const float> rows, std::span<float> pooled);
Status RowGradients(const Bags& bags, std::span<const float> pooled_gradients,
                    std::span<float> row_gradients);
// The gradient of each row's weight, one float a row. It ignores `mean`, and so is only for sums.
Status WeightGradients(const Bags& bags, std::span<const float> rows,
                       std::span<const float> pooled_gradients, std::span<float> weight_gradients);

// The next two work on the rows of distinct keys, and check nothing. The bags' row i is row
// `row_of[i]` of those. Consecutive bags' outputs or gradients are `stride` floats apart. Without
// bounds there is no pooling, and each row is an output. Both give the same bits as the functions
// above.

void PoolDistinct(const Bags& bags, std::span<const uint32_t> row_of, const float* rows,
                  float* outputs, size_t stride);
// Adds the rows' gradients to `sums`, in order.
void SumGradients(const Bags& bags, std::span<const uint32_t> row_of, const float* gradients,
                  size_t stride, float* sums);

}  // namespace sparsekv
