// A row's key in RocksDB.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "table/disk_tier.h"
#include "table/partition.h"

namespace sparsekv {

// A key as one number, in the same order.
using DiskPosition = __uint128_t;
inline constexpr DiskPosition kEndOfDisk = DiskPosition{1} << 96;

inline DiskPosition PositionOf(TableId table, uint64_t hash) {
  return DiskPosition{table} << 64 | hash;
}
inline TableId TableAt(DiskPosition position) { return static_cast<TableId>(position >> 64); }

// The table's id and then the key's hash. Both are big-endian, so that each partition of a table is
// one range of RocksDB's keys.
class DiskKey {
 public:
  DiskKey() = default;
  DiskKey(TableId table, uint64_t hash) {
    StoreUnaligned(bytes_.data(), __builtin_bswap32(table));
    StoreUnaligned(bytes_.data() + sizeof table, __builtin_bswap64(hash));
  }

  static TableId TableOf(const char* key) { return __builtin_bswap32(LoadUnaligned<TableId>(key)); }
  static DiskPosition PositionOf(const char* key) {
    return sparsekv::PositionOf(TableOf(key),
                                __builtin_bswap64(LoadUnaligned<uint64_t>(key + sizeof(TableId))));
  }
  std::string_view bytes() const { return {bytes_.data(), bytes_.size()}; }

 private:
  std::array<char, sizeof(TableId) + sizeof(uint64_t)> bytes_{};
};

struct HashedKey {
  uint64_t hash;
  size_t index;
};

// Puts key_at(0) ... key_at(count - 1) in their order on disk.
template <typename KeyAt>
std::vector<HashedKey> SortByHash(size_t count, const KeyAt& key_at) {
  std::vector<HashedKey> order(count);
  for (size_t i = 0; i < count; ++i) order[i] = {HashKey(key_at(i)), i};
  std::ranges::sort(order, {}, &HashedKey::hash);
  return order;
}

}  // namespace sparsekv
