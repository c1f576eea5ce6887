// Row-wise Adagrad for the peers. A row is `dim` weights, and then the sum of mean squared
// gradients.
#pragma once

#include <cmath>

#include "bench/peers/peer.h"

namespace sparsekv::peers {

[[gnu::always_inline]] inline void Descend(const Shape& shape, size_t dim,
                                           const float* __restrict gradient,
                                           float* __restrict row) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (size_t i = 0; i < dim; ++i) squares += gradient[i] * gradient[i];
  const float rate =
      shape.lr / (std::sqrt(row[dim] += squares / static_cast<float>(dim)) + shape.eps);
  for (size_t i = 0; i < dim; ++i) row[i] -= rate * gradient[i];
}

}  // namespace sparsekv::peers
