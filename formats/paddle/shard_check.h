// Notices that a table of Paddle's lacks its last files, although the files do not say how many
// there should be.
#pragma once

#include <optional>
#include <vector>

#include "sparsekv/spec.h"

namespace sparsekv {

class ShardCheck {
 public:
  explicit ShardCheck(size_t files) : rows_(files) {}

  // `shard` is the number of the file that has the row, and is below the number of files.
  void Add(uint64_t shard, Key key);

  // Paddle puts a key in file number key % N, so N divides the difference of the two for every
  // row. Returns the N that the keys point to, if that is more than the files.
  std::optional<uint64_t> LikelyShards() const;
  // Of a dense table's several files, the last is always shorter than the others.
  bool DenseEndsEarly() const { return rows_.size() > 1 && rows_.back() == rows_.front(); }

 private:
  std::vector<uint64_t> rows_;  // For each file.
  uint64_t divisor_ = 0;        // The greatest common divisor of the differences.
  uint64_t differences_ = 0;    // How many were not 0.
};

}  // namespace sparsekv
