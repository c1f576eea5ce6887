#pragma once

#include <cmath>

#include <memory>
#include <span>

#include "table/table.h"

namespace sparsekv {

// Rounded up.
inline size_t ShareOf(size_t count, double share) {
  return std::min(count, static_cast<size_t>(std::ceil(static_cast<double>(count) * share)));
}

// One round of eviction: takes the coldest of a sample from all tables, about `bytes` in all, or
// about `rows` if that is fewer and not zero. Returns how many rows it took. One round at a time.
StatusOr<size_t> EvictColdRows(std::span<const std::shared_ptr<Table>> tables, DiskTier& disk,
                               size_t bytes, size_t rows);

}  // namespace sparsekv
