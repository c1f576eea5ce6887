#include "table/key_listing.h"

#include <algorithm>

namespace sparsekv {

KeyListing::KeyListing(Shard& shard, MemoryPool& pool, uint64_t first_hash, uint64_t last_hash,
                       size_t least_keys)
    : pool_(pool), first_hash_(first_hash), last_hash_(last_hash) {
  const size_t most = std::max(least_keys, pool.limit() / 64 / sizeof(Item));
  shard.ListKeys(
      [&](Key key) {
        if (const uint64_t hash = HashKey(key); Covers(hash)) items_.push_back({hash, key});
      },
      [&] {
        if (items_.size() > most + most / 2) KeepLowest(most);
      });
  KeepLowest(most);
  std::ranges::sort(items_, {}, &Item::hash);
  items_.erase(std::ranges::unique(items_, {}, &Item::hash).begin(), items_.end());
  items_.shrink_to_fit();
  pool_.Charge(items_.capacity() * sizeof(Item));
}

void KeyListing::KeepLowest(size_t count) {
  if (items_.size() <= count) return;
  const auto last = items_.begin() + static_cast<ptrdiff_t>(count) - 1;
  std::ranges::nth_element(items_, last, {}, &Item::hash);
  last_hash_ = last->hash;
  items_.resize(count);
}

std::span<const KeyListing::Item> KeyListing::From(uint64_t hash) const {
  return {std::ranges::lower_bound(items_, hash, {}, &Item::hash), items_.end()};
}

}  // namespace sparsekv
