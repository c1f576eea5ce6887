// Which server and shard own a key. The mapping is part of every format, and never changes.
#pragma once

#include <cstdint>

#include "sparsekv/spec.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace sparsekv {

inline constexpr uint32_t kPartitions = 1024;
inline constexpr int kPartitionShift = 54;

// On eight bytes XXH3 is a bijection, so no two keys share a hash.
inline uint64_t HashKey(Key key) { return XXH3_64bits(&key, sizeof key); }

inline uint32_t PartitionOfHash(uint64_t hash) { return hash >> kPartitionShift; }

// The partitions [begin, end), never empty.
struct PartitionRange {
  uint32_t begin = 0;
  uint32_t end = kPartitions;

  uint32_t size() const { return end - begin; }
  bool Contains(uint32_t partition) const { return partition >= begin && partition < end; }
  bool Overlaps(PartitionRange other) const { return begin < other.end && other.begin < end; }
  uint64_t first_hash() const { return uint64_t{begin} << kPartitionShift; }
  uint64_t last_hash() const { return (uint64_t{end} << kPartitionShift) - 1; }

  // Splits the range into `count` near-equal pieces, and returns piece `index`. `count` must not
  // exceed size().
  PartitionRange Piece(uint32_t index, uint32_t count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

}  // namespace sparsekv
