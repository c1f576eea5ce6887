// Scans and searches of a table's rows, which run while writes go on.
#include "table/table.h"

namespace sparsekv {
namespace {

constexpr size_t kRowsPerHold = 256;
// FindKeys calls `found` after at most this many rows, so that the caller regains control even when
// nothing matches.
constexpr size_t kMaxRowsPerBatch = 1 << 18;
// More scans than this, each in another shard of one table, have to list its keys again and again.
constexpr size_t kMaxListings = 4;

// Replaces each of the rows from `first` on with its record in memory, if the shard has one.
void UpdateFromMemory(Shard& shard, Records& rows, size_t first) {
  std::vector<Entry> entries;
  for (size_t next = first; next < rows.size(); entries.clear()) {
    for (; next < rows.size() && entries.size() < kRowsPerHold; ++next) {
      const Key key = rows[next].key;
      entries.push_back({key, static_cast<uint32_t>(HashKey(key)), static_cast<uint32_t>(next)});
    }
    shard.mutex.GiveWay();
    const WriterLock lock(shard.mutex);
    shard.CopyRecords(entries, rows);
  }
}

void RemoveAbsent(Records& rows, size_t first) {
  size_t kept = first;
  for (size_t i = first; i < rows.size(); ++i) {
    if (rows[i].present() && kept++ != i)
      std::memcpy(&rows[kept - 1], &rows[i], rows.record_bytes());
  }
  rows.Resize(kept);
}

}  // namespace

StatusOr<std::optional<uint64_t>> Table::Scan(uint64_t first_hash, size_t limit, Records& out) {
  const Routes& routes = tiers_.routes();
  const uint32_t shard = routes.OwnerOf(first_hash);
  if (shard == routes.owners()) return InvalidArgument("the scan's cursor is not this server's");
  for (const size_t size_before = out.size();; out.Resize(size_before)) {
    const TableId id = id_;
    const std::shared_ptr<const KeyListing> listing = ListingAt(shard, first_hash, limit);
    ASSIGN_OR_RETURN(const uint64_t last_hash,
                     ScanListed(*shards_[shard], *listing, first_hash, limit, out));
    if (id != id_) continue;
    if (last_hash == listing->last_hash()) {
      const MutexLock lock(listings_mutex_);
      std::erase_if(listings_, [&](const KeptListing& kept) { return kept.keys == listing; });
    }
    return last_hash == UINT64_MAX ? std::nullopt : std::optional(last_hash + 1);
  }
}

// A scan may use any listing that was made after it began. Every scan makes one as it enters a
// shard, and that replaces the shard's last. So whichever it finds later is new enough.
std::shared_ptr<const KeyListing> Table::ListingAt(uint32_t shard, uint64_t hash, size_t limit) {
  const PartitionRange range = tiers_.routes().range().Piece(shard, shards_.size());
  const MutexLock lock(listings_mutex_);
  const TableId id = id_;
  const auto kept = std::ranges::find(listings_, shard, &KeptListing::shard);
  if (kept != listings_.end()) {
    if (hash != range.first_hash() && kept->id == id && kept->keys->Covers(hash)) {
      kept->used = true;
      return kept->keys;
    }
    listings_.erase(kept);
  }
  if (listings_.size() == kMaxListings) listings_.erase(listings_.begin());
  auto keys =
      std::make_shared<KeyListing>(*shards_[shard], tiers_.pool(), hash, range.last_hash(), limit);
  listings_.push_back({shard, id, keys});
  return keys;
}

void Table::DropIdleListings() {
  const MutexLock lock(listings_mutex_);
  std::erase_if(listings_, [](const KeptListing& kept) { return !kept.used; });
  for (KeptListing& kept : listings_) kept.used = false;
}

StatusOr<uint64_t> Table::ScanListed(Shard& shard, const KeyListing& listing, uint64_t first_hash,
                                     size_t limit, Records& out) {
  std::span<const KeyListing::Item> listed = listing.From(first_hash);
  uint64_t last_hash = listed.size() > limit ? listed[limit - 1].hash : listing.last_hash();
  listed = listed.first(std::min(listed.size(), limit));
  // Those that stay marked as loading have left memory since they were listed.
  const size_t first = out.size();
  out.Resize(first + listed.size());
  for (size_t i = 0; i < listed.size(); ++i)
    out[first + i] = {.key = listed[i].key, .flags = Row::kLoading};
  UpdateFromMemory(shard, out, first);

  if (spilled()) {
    Records resident(record_bytes());
    if (!listed.empty()) resident.Append(&out[first], listed.size());
    out.Resize(first);
    const auto emit = [&](const Row& row, uint64_t hash) {
      if (row.present()) out.Append(&row);
      if (out.size() == first + limit) last_hash = hash;
    };
    size_t next = 0;
    const auto emit_resident_through = [&](uint64_t hash) {
      for (; next < listed.size() && listed[next].hash <= std::min(hash, last_hash); ++next)
        emit(resident[next], listed[next].hash);
    };
    RETURN_IF_ERROR(tiers_.disk()->Scan(on_disk(), {first_hash}, [&](const Row& row) {
      const uint64_t hash = HashKey(row.key);
      emit_resident_through(hash);
      if (hash > last_hash) return false;
      // Where a key is in memory and on disk, the record in memory wins.
      if (next == 0 || listed[next - 1].hash != hash || resident[next - 1].loading())
        emit(row, hash);
      return true;
    }));
    emit_resident_through(last_hash);
    // A row from disk may have come into memory since the listing, and changed there.
    UpdateFromMemory(shard, out, first);
  }
  RemoveAbsent(out, first);
  return last_hash;
}

Status Table::FindKeys(const RowTest& test, FoundKeys found) {
  for (;;) {
    const TableId id = id_;
    RETURN_IF_ERROR(FindKeysOnce(test, found));
    if (id == id_) return OkStatus();
  }
}

Status Table::FindKeysOnce(const RowTest& test, FoundKeys found) {
  std::vector<Key> keys;
  size_t seen = 0;
  const auto has_room = [&] { return seen < kMaxRowsPerBatch && keys.size() < keys_per_fetch(); };
  const auto look_at = [&](const Row& row) {
    if (row.present() && test(row)) keys.push_back(Key{row.key});
    ++seen;
    return has_room();
  };
  const auto deliver = [&] {
    seen = 0;
    return found(std::exchange(keys, {}));
  };

  for (const auto& shard : shards_) {
    for (const RecordSetId id : kRecordSets) {
      RETURN_IF_ERROR(shard->Walk(
          id, [&](uint32_t, const Row& row) { return look_at(row); },
          [&] { return has_room() ? OkStatus() : deliver(); }));
    }
  }
  RETURN_IF_ERROR(deliver());

  // A row that was evicted before the walk reached it is on disk by now.
  for (std::optional<uint64_t> next = 0; next && spilled();) {
    const uint64_t first_hash = *std::exchange(next, std::nullopt);
    RETURN_IF_ERROR(tiers_.disk()->Scan(on_disk(), {first_hash}, [&](const Row& row) {
      if (!look_at(row) && HashKey(row.key) != UINT64_MAX) next = HashKey(row.key) + 1;
      return !next;
    }));
    RETURN_IF_ERROR(deliver());
  }
  return OkStatus();
}

}  // namespace sparsekv
