// Scans and searches of a table's rows, which run while writes go on.
#include "table/table.h"

namespace sparsekv {
namespace {

constexpr size_t kRowsPerHold = 1024;
// FindKeys calls `found` after at most this many rows, so that the caller regains control even when
// nothing matches.
constexpr size_t kMaxRowsPerBatch = 1 << 18;

}  // namespace

StatusOr<std::optional<uint64_t>> Table::Scan(uint64_t first_hash, size_t limit, Records& out) {
  const Routes& routes = tiers_.routes();
  const uint32_t owner = routes.OwnerOf(first_hash);
  if (owner == routes.owners()) return InvalidArgument("the scan's cursor is not this server's");
  Records resident(record_bytes());
  {
    const WriterLock lock(shards_[owner]->mutex);
    shards_[owner]->CopyLowestHashes(first_hash, limit, resident);
  }
  // `resident` has every record in memory from first_hash to last_hash. Where a key is also on
  // disk, the record in memory wins.
  uint64_t last_hash = resident.size() == limit
                           ? HashKey(resident[limit - 1].key)
                           : routes.range().Piece(owner, routes.owners()).last_hash();
  const size_t full = out.size() + limit;
  const auto emit = [&](const Row& row) {
    if (row.present()) out.Append(&row);
    if (out.size() == full) last_hash = HashKey(row.key);
  };
  size_t next = 0;
  const auto emit_resident_through = [&](uint64_t hash) {
    while (next < resident.size() && HashKey(resident[next].key) <= std::min(hash, last_hash))
      emit(resident[next++]);
  };
  if (spilled()) {
    RETURN_IF_ERROR(tiers_.disk()->Scan(on_disk(), first_hash, nullptr, [&](const Row& row) {
      const uint64_t hash = HashKey(row.key);
      emit_resident_through(hash);
      if (hash > last_hash) return false;
      if (next == 0 || resident[next - 1].key != row.key) emit(row);
      return true;
    }));
  }
  emit_resident_through(last_hash);
  return last_hash == UINT64_MAX ? std::nullopt : std::optional(last_hash + 1);
}

Status Table::FindKeys(const RowTest& test, FoundKeys found) {
  std::vector<Key> keys;
  size_t seen = 0;
  const auto look_at = [&](const Row& row) {
    if (row.present() && test(row)) keys.push_back(Key{row.key});
    return ++seen < kMaxRowsPerBatch && keys.size() < keys_per_fetch();
  };
  const auto deliver = [&] {
    seen = 0;
    return found(std::exchange(keys, {}));
  };

  // Walk backwards. A removal moves only the last record, into a hole, so no unvisited record can
  // move behind the walk.
  for (const auto& shard : shards_) {
    for (const RecordSetId id : kRecordSets) {
      for (size_t next = SIZE_MAX; next != 0;) {
        shard->mutex.GiveWay();
        bool room = true;
        {
          const WriterLock lock(shard->mutex);
          const RecordSet& records = shard->records(id);
          next = std::min<size_t>(next, records.size());
          for (size_t left = kRowsPerHold; room && left > 0 && next > 0; --left)
            room = look_at(records[--next]);
        }
        if (!room) RETURN_IF_ERROR(deliver());
      }
    }
  }
  RETURN_IF_ERROR(deliver());

  // A row that was evicted before the walk reached it is on disk by now.
  for (std::optional<uint64_t> next = 0; next && spilled();) {
    const uint64_t first_hash = *std::exchange(next, std::nullopt);
    RETURN_IF_ERROR(tiers_.disk()->Scan(on_disk(), first_hash, nullptr, [&](const Row& row) {
      if (!look_at(row) && HashKey(row.key) != UINT64_MAX) next = HashKey(row.key) + 1;
      return !next;
    }));
    RETURN_IF_ERROR(deliver());
  }
  return OkStatus();
}

}  // namespace sparsekv
