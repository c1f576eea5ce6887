#include "table/key_batch.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace sparsekv {

Routes::Routes(PartitionRange range, uint32_t owners) : range_(range), owners_(owners) {
  owner_.fill(owners);
  for (uint32_t owner = 0; owner < owners; ++owner) {
    const PartitionRange piece = range.Piece(owner, owners);
    std::fill(owner_.begin() + piece.begin, owner_.begin() + piece.end, owner);
  }
}

StatusOr<KeyBatch> KeyBatch::Group(std::span<const Key> keys, const Routes& routes) {
  const uint32_t owners = routes.owners();
  KeyBatch batch;
  batch.entries_ = Buffer<Entry>(keys.size());
  Entry* entries = batch.entries_.data();
  if (owners == 1 && routes.range().size() == kPartitions) {
    for (uint32_t i = 0; i < keys.size(); ++i) {
      entries[i] = {keys[i], static_cast<uint32_t>(HashKey(keys[i])), i};
    }
    batch.starts_.push_back(keys.size());
    return batch;
  }

  // For each key: its owner in the high 32 bits, and the low half of its hash in the low 32.
  const Buffer<uint64_t> routed(keys.size());
  std::vector<uint32_t> next(owners + 1);
  for (size_t i = 0; i < keys.size(); ++i) {
    const uint64_t hash = HashKey(keys[i]);
    const uint64_t owner = routes.OwnerOf(hash);
    routed[i] = owner << 32 | static_cast<uint32_t>(hash);
    ++next[owner];
  }
  for (size_t i = 0; next[owners] != 0; ++i) {
    if (routed[i] >> 32 != owners) continue;
    return InvalidArgument("key {} is in partition {}, and this server owns {} to {}", keys[i],
                           PartitionOfHash(HashKey(keys[i])), routes.range().begin,
                           routes.range().end - 1);
  }
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0U);
  batch.starts_ = next;
  for (uint32_t i = 0; i < keys.size(); ++i) {
    entries[next[routed[i] >> 32]++] = {keys[i], static_cast<uint32_t>(routed[i]), i};
  }
  return batch;
}

void KeyBatch::MergeRepeats() {
  size_t largest = 0;
  for (size_t g = 0; g < groups(); ++g) largest = std::max(largest, group(g).size());
  // Repeats are found with a temporary hash table. While that is small, it is kept sparse, since
  // collisions cost mispredicted branches.
  const size_t mask =
      std::bit_ceil(std::max(largest * 2, std::min<size_t>(largest * 16, 16384))) - 1;
  // A slot holds 1 + the index of a kept entry. Slots filled by earlier groups count as empty, so
  // the table never needs clearing.
  std::vector<uint32_t> slots(mask + 1);
  Entry* entries = entries_.data();
  uint32_t kept = 0;
  for (size_t g = 0; g < groups(); ++g) {
    const Entries unmerged = group(g);
    const uint32_t first = starts_[g] = kept;
    for (const Entry entry : unmerged) {
      size_t slot = entry.hash & mask;
      while (slots[slot] > first && entries[slots[slot] - 1].key != entry.key) {
        slot = (slot + 1) & mask;
      }
      if (slots[slot] > first) {
        repeats_.push_back({slots[slot] - 1, entry.position});
      } else {
        entries[kept] = entry;
        slots[slot] = ++kept;
      }
    }
  }
  starts_.back() = kept;
}

}  // namespace sparsekv
