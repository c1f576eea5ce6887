// A row's key in RocksDB.
#pragma once

#include <array>
#include <string_view>

#include "table/disk_tier.h"

namespace sparsekv {

// The table's id and then the key's hash. Both are big-endian, so that each partition of a table is
// one range of RocksDB's keys.
class DiskKey {
 public:
  DiskKey(TableId table, uint64_t hash) {
    StoreUnaligned(bytes_.data(), __builtin_bswap32(table));
    StoreUnaligned(bytes_.data() + sizeof table, __builtin_bswap64(hash));
  }

  static TableId TableOf(const char* key) { return __builtin_bswap32(LoadUnaligned<TableId>(key)); }
  std::string_view bytes() const { return {bytes_.data(), bytes_.size()}; }

 private:
  std::array<char, sizeof(TableId) + sizeof(uint64_t)> bytes_;
};

}  // namespace sparsekv
