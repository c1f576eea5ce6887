#pragma once

#include <absl/container/flat_hash_map.h>

#include "sparsekv/operations.h"

namespace sparsekv {

// The keys and columns of a push, owned.
struct Gradients {
  std::vector<Key> keys;
  std::vector<float> rows;
  // One for each key. The last two are both empty unless a push has carried either.
  std::vector<double> counts;
  std::vector<double> shows;
  std::vector<double> clicks;

  // Here and below, the push's columns must fit its keys.
  void Append(const WriteOp& push);
  std::vector<ColumnIn> columns() const;
};

// Pushes summed by key in order of appearance, which gives the bits that one push of them all
// would.
class RowSums {
 public:
  explicit RowSums(size_t dim) : dim_(dim) {}

  void Add(const WriteOp& push);

  size_t dim() const { return dim_; }
  size_t size() const { return sums_.keys.size(); }
  Gradients Release() && { return std::move(sums_); }

 private:
  size_t dim_;
  Gradients sums_;
  absl::flat_hash_map<Key, size_t> places_;  // In sums_.
};

}  // namespace sparsekv
