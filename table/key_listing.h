// The keys that a shard has in memory, in hash order, for scans.
//
// A shard's index has another order. So a scan lists the keys once as it enters the shard, and then
// takes each batch from that list.
#pragma once

#include "table/shard.h"

namespace sparsekv {

// Thread-safe. It counts its memory against the budget.
class KeyListing {
 public:
  struct Item {
    uint64_t hash;
    Key key;
  };

  // Lists the keys with hashes in [first_hash, last_hash]. If they would take more than a small
  // share of the budget, it lists only the lowest, but at least `least_keys` of them. One shard's
  // listings must not be made at once.
  KeyListing(Shard& shard, MemoryPool& pool, uint64_t first_hash, uint64_t last_hash,
             size_t least_keys);
  KeyListing(const KeyListing&) = delete;
  KeyListing& operator=(const KeyListing&) = delete;
  ~KeyListing() { pool_.Refund(items_.capacity() * sizeof(Item)); }

  // The listing has every key up to here that was in memory all the while that it was made.
  uint64_t last_hash() const { return last_hash_; }
  bool Covers(uint64_t hash) const { return hash >= first_hash_ && hash <= last_hash_; }
  std::span<const Item> From(uint64_t hash) const;

 private:
  void KeepLowest(size_t count);

  MemoryPool& pool_;
  const uint64_t first_hash_;
  uint64_t last_hash_;
  std::vector<Item> items_;
};

}  // namespace sparsekv
