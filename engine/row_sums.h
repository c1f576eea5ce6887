#pragma once

#include <absl/container/flat_hash_map.h>

#include <span>
#include <vector>

#include "sparsekv/spec.h"

namespace sparsekv {

// Rows summed by key in order of appearance, which gives the bits that one push of them all would.
class RowSums {
 public:
  explicit RowSums(size_t dim) : dim_(dim) {}

  // `rows` has `dim` floats for each key.
  void Add(std::span<const Key> keys, std::span<const float> rows);

  size_t dim() const { return dim_; }
  std::span<const Key> keys() const { return keys_; }
  std::span<const float> rows() const { return rows_; }
  std::pair<std::vector<Key>, std::vector<float>> Release() && {
    return {std::move(keys_), std::move(rows_)};
  }

 private:
  size_t dim_;
  std::vector<Key> keys_;
  std::vector<float> rows_;
  absl::flat_hash_map<Key, size_t> places_;  // In keys_.
};

}  // namespace sparsekv
