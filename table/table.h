// One variable's rows, in memory and on disk.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "table/key_listing.h"
#include "table/shard.h"
#include "table/tiers.h"

namespace sparsekv {

// One output of Table::Read: it copies `bytes` bytes at `offset` in the record of keys[i] to out +
// i * bytes.
struct Extract {
  size_t offset;
  size_t bytes;
  std::byte* out;
};

struct TableStats {
  KeyCount keys;
  uint64_t rows_in_memory = 0;
  uint64_t records = 0;       // Records in memory, including placeholders and tombstones.
  uint64_t record_bytes = 0;  // The size of those records.
  uint64_t memory_bytes = 0;
  uint64_t disk_lookups = 0;
};

// Why rows are pinned. A read leaves each record in its set, so that a search cannot miss it.
// kOverwrite is TableWrite::Prepare's `overwrite_disk_rows`.
enum class PinFor : uint8_t { kRead, kWrite, kOverwrite };

// Thread-safe. Writes go through TableWrite.
class Table {
 public:
  Table(Tiers& tiers, TableId id, RecordSizes sizes, uint32_t epoch);
  ~Table();

  // Copies the `extracts` of each key's row. Appends the position of each key that has no visible
  // row to `unknown`, in any order. Never waits for memory: rows from disk stay in memory only if
  // there is room. If `places` is not null, a write is to follow, and it gets the keys' Places.
  Status Read(std::span<const Key> keys, std::span<const Extract> extracts,
              std::vector<uint32_t>& unknown, uint32_t* places = nullptr);

  // Appends up to `limit` present rows in hash order from `first_hash`, which must be in this
  // store's range. Returns the hash to go on from, or nothing after the last possible one. A scan
  // starts at the range's first hash, and meets each key that is present from then until its end.
  StatusOr<std::optional<uint64_t>> Scan(uint64_t first_hash, size_t limit, Records& out);

  // Frees the listings that no scan has used since the last call. Their scans have been given up.
  void DropIdleListings();

  // Calls `found` with the keys of the rows that pass `test`, in small batches that may be empty.
  // `found` may write to the table. No row is missed unless it is written during the search. A key
  // may be reported twice, or because an old version of its row passed.
  using FoundKeys = absl::FunctionRef<Status(std::span<const Key>)>;
  Status FindKeys(const RowTest& test, FoundKeys found);

  // Brings the rows of a merged batch into memory, and keeps them there until Release. After an
  // error, nothing is held.
  Status Hold(const KeyBatch& batch, PinFor purpose);
  void Release(const KeyBatch& batch) { Unpin(batch, batch.groups()); }

  // Puts rows straight on disk. Their keys must be new, and nothing else may use the table yet.
  Status Ingest(const Records& records);
  // Makes room for about this many full rows, if it can, so that the index is not rebuilt again and
  // again.
  void ExpectRows(uint64_t rows);
  // Sets the count of keys, for a table that is being restored and already has rows on disk.
  void SetKeyCount(KeyCount count);

  // Writes and snapshots pass through the shards in the order of their turns. TakeTurn is not
  // thread-safe: hold the commit lock, or be the table's only user. Every turn must be used, or
  // later ones wait for ever.
  uint64_t TakeTurn() { return next_turn_++; }
  // Uses up a turn without changing anything, which waits for all earlier turns.
  void PassTurn(uint64_t turn);

  // Whether the disk may have rows.
  bool spilled() const { return spilled_; }
  // Sets spilled(). Returns false while writes that assumed an empty disk are still in flight; no
  // row may be evicted until it returns true.
  bool StartSpilling();

  // Call it once nothing will call Ingest or SetKeyCount, or overwrite disk rows, again. From then
  // on, a table that has spilled may return to memory.
  void MarkComplete();
  void ForbidReturn() { may_return_ = false; }
  bool may_return() const { return may_return_ && spilled(); }
  KeyCount KeysToReturn() const;
  // Brings in the next `bytes` of the rows on disk. After the last, it ends spilled(), purges the
  // rows on disk, and takes a new id. Only the thread that evicts may call it, and only while no
  // snapshot exists.
  Status ReturnSomeRows(size_t bytes);

  // Whether so many rows were erased since the last true answer that their tombstones are worth
  // writing to disk before eviction would.
  bool TakeManyErasures();

  TableStats stats() const;
  // Whoever looks in memory and then on disk must start over if the id has changed in between.
  TableId id() const { return id_; }
  DiskTable on_disk() const { return {id_, sizes_}; }
  size_t record_bytes(RecordSetId records = kWide) const {
    return records == kWide ? sizes_.full_bytes : sizes_.short_bytes;
  }
  Tiers& tiers() const { return tiers_; }
  std::span<const std::unique_ptr<Shard>> shards() const { return shards_; }

 private:
  friend class TableWrite;

  struct KeptListing {
    uint32_t shard;
    TableId id;  // The table's id when the listing was made.
    std::shared_ptr<const KeyListing> keys;
    bool used = true;  // Since the last call of DropIdleListings.
  };

  std::shared_ptr<const KeyListing> ListingAt(uint32_t shard, uint64_t hash, size_t limit);
  // Returns the last hash that the appended rows cover.
  StatusOr<uint64_t> ScanListed(Shard& shard, const KeyListing& listing, uint64_t first_hash,
                                size_t limit, Records& out);
  Status FindKeysOnce(const RowTest& test, FoundKeys found);

  // Calls work(shard, entries) under each shard's lock, leaving busy shards for last.
  template <typename Work>
  void ForEachGroup(const KeyBatch& batch, const Work& work);

  // The fast path of Read. Returns how many keys it read, from the first on; Read does the others.
  // It holds all the shards' locks in a vector, which clang cannot follow.
  size_t ReadInOrder(std::span<const Key> keys, size_t row_bytes, std::span<const Extract> extracts,
                     std::vector<uint32_t>& unknown,
                     uint32_t* places) ABSL_NO_THREAD_SAFETY_ANALYSIS;

  // Pins every key of a merged batch, or none. Appends the keys that the caller must fetch to
  // `loading`.
  Status Pin(const KeyBatch& batch, PinFor purpose, std::vector<Key>& loading);
  // Like Pin, for an erase from a table that has spilled. `loading` gets indexes into
  // batch.entries().
  Status PinHeaders(const KeyBatch& batch, std::vector<uint32_t>& loading);
  Status PinGroups(const KeyBatch& batch, absl::FunctionRef<bool(Shard&, size_t group)> pin);
  void Unpin(const KeyBatch& batch, size_t groups);
  // Reads distinct keys from disk, and fills their placeholders if they are `pinned`.
  Status Fetch(std::span<const Key> keys, bool pinned, Records& out);
  size_t keys_per_fetch() const { return std::min<size_t>(16384, 4 * kMiB / record_bytes()); }
  Status ReadFromDisk(Entries wanted, std::span<const Extract> extracts,
                      std::vector<uint32_t>& unknown);

  Tiers& tiers_;
  std::atomic<TableId> id_;
  const RecordSizes sizes_;
  std::vector<std::unique_ptr<Shard>> shards_;
  uint64_t next_turn_ = 0;
  std::atomic<bool> spilled_ = false;
  // Writes in flight that hold reservations instead of pins; see TableWrite::Reserve.
  std::atomic<uint32_t> unpinned_writes_ = 0;
  std::atomic<uint64_t> disk_lookups_ = 0;
  std::atomic<uint64_t> erasures_ = 0;  // For TakeManyErasures. It counts only once spilled.
  std::atomic<bool> may_return_ = false;
  std::atomic<uint64_t> next_to_return_ = 0;  // The hash at which ReturnSomeRows goes on.

  Mutex listings_mutex_;  // Also held while a listing is made. Taken before a shard's lock.
  // The listings of the scans under way, oldest first. A shard has at most one.
  std::vector<KeptListing> listings_ ABSL_GUARDED_BY(listings_mutex_);
};

}  // namespace sparsekv
