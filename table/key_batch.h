// The first stage of every call: hash the keys, group them by owner, and merge repeats.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "base/bytes.h"
#include "base/status.h"
#include "table/partition.h"

namespace sparsekv {

// Splits a range of partitions among owners: servers, or the shards of one.
class Routes {
 public:
  Routes(PartitionRange range, uint32_t owners);

  PartitionRange range() const { return range_; }
  uint32_t owners() const { return owners_; }
  // Returns owners() for a hash outside the range.
  uint32_t OwnerOf(uint64_t hash) const { return owner_[PartitionOfHash(hash)]; }

 private:
  PartitionRange range_;
  uint32_t owners_;
  std::array<uint16_t, kPartitions> owner_;
};

struct Entry {
  Key key;
  uint32_t hash;      // The low 32 bits of HashKey, which are independent of the partition.
  uint32_t position;  // The key's index in the caller's array.
};

using Entries = std::span<const Entry>;

// Where an earlier read found each of a call's keys, by position: the number of its wide record. A
// row may have moved since, so each is checked against its key before it is used. May be empty.
using Places = std::span<const uint32_t>;

// A later appearance of entries()[entry].key.
struct Repeat {
  uint32_t entry;
  uint32_t position;
};

// A call's keys, in one group for each owner.
class KeyBatch {
 public:
  // Fails on a key that no owner has. Within a group, keys keep their order.
  static StatusOr<KeyBatch> Group(std::span<const Key> keys, const Routes& routes);

  // Keeps the first appearance of each key, and moves the others to repeats(). Call it once.
  void MergeRepeats();

  Entries entries() const { return entries_.span().first(starts_.back()); }
  size_t groups() const { return starts_.size() - 1; }
  size_t start(size_t group) const { return starts_[group]; }
  Entries group(size_t group) const {
    return entries_.span().subspan(starts_[group], starts_[group + 1] - starts_[group]);
  }
  // The repeats of any one key are in order of appearance.
  std::span<const Repeat> repeats() const { return repeats_; }

 private:
  Buffer<Entry> entries_;
  std::vector<uint32_t> starts_{0};
  std::vector<Repeat> repeats_;
};

}  // namespace sparsekv
