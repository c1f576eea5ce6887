// Chooses the least used rows of all tables, and moves them out of memory.
#pragma once

#include <cmath>
#include <memory>
#include <span>

#include "table/table.h"

namespace sparsekv {

// The fraction `share` of `count`, rounded up, and at most `count`.
inline size_t ShareOf(size_t count, double share) {
  return std::min(count, static_cast<size_t>(std::ceil(static_cast<double>(count) * share)));
}

// One pass of eviction: samples the rows of all tables, and evicts the coldest. It aims for `bytes`
// in all, or for `rows` if that is less and not zero. Returns how many rows it evicted. Calls must
// not overlap.
StatusOr<size_t> EvictColdRows(std::span<const std::shared_ptr<Table>> tables, DiskTier& disk,
                               size_t bytes, size_t rows);

// Evicts the tombstones of a table that has spilled, in runs of about `bytes`, so that merges can
// free the disk space of its erased rows. Calls must not overlap with each other or with a pass.
Status EvictTombstones(Table& table, DiskTier& disk, size_t bytes);

}  // namespace sparsekv
