// How a dense array maps to rows: block i has the key FirstBlockKey(name) + i, and the last block
// is padded with zeros.
#pragma once

#include <algorithm>
#include <numeric>
#include <string_view>

#include "base/hash.h"
#include "sparsekv/spec.h"

namespace sparsekv {

// One request must hold the whole array.
inline constexpr uint64_t kMaxDenseElements = uint64_t{1} << 28;

// Returns kMaxDenseElements + 1 for any larger count, and so never overflows.
inline uint64_t ElementCount(const Shape& shape) {
  constexpr uint64_t kTooMany = kMaxDenseElements + 1;
  uint64_t count = 1;
  for (const uint64_t size : shape) count = std::min(count * std::min(size, kTooMany), kTooMany);
  return count;
}

// Depends on the name so that small variables do not all land on one server.
inline Key FirstBlockKey(std::string_view name) { return HashBytes(AsBytes(name)); }

// The rows that hold a dense array of one shape.
struct DenseBlocks {
  explicit DenseBlocks(const Shape& shape)
      : elements(ElementCount(shape)),
        dim(std::clamp<uint64_t>(elements, 1, 1024)),
        count(DivideRoundingUp(elements, dim)) {}

  size_t padded_elements() const { return count * dim; }

  std::vector<Key> KeysOf(std::string_view name) const {
    std::vector<Key> keys(count);
    std::iota(keys.begin(), keys.end(), FirstBlockKey(name));
    return keys;
  }

  uint64_t elements;
  uint32_t dim;  // The elements in one block.
  size_t count;
};

inline VariableSpec DenseSpec(const Shape& shape, const Optimizer& optimizer) {
  return {.dim = DenseBlocks(shape).dim,
          .optimizer = optimizer,
          .initializer = Constant{},
          .shape = shape};
}

}  // namespace sparsekv
