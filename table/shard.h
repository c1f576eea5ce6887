// The rows in memory of one range of partitions, under one lock.
//
// The wide lane has room for any row, and every write but an erase works there. A row that is not
// full, such as a tombstone, moves to the narrow lane when nothing pins it, if there is memory for
// that.
#pragma once

#include <array>
#include <vector>

#include "table/record_set.h"
#include "table/row_editor.h"
#include "table/turnstile.h"

namespace sparsekv {

enum RecordSetId : uint8_t { kWide, kNarrow };
inline constexpr std::array kRecordSets{kWide, kNarrow};

// Bytes of rows, by heat.
using HeatHistogram = std::array<uint64_t, UINT8_MAX + 1>;

// What a shard says of the instant at which a snapshot cut it.
struct ShardCut {
  uint32_t epoch = 0;
  KeyCount keys;
  bool knows_erasures = false;
};

// Hold `mutex` for every call that does not say otherwise.
class alignas(64) Shard {
 public:
  Shard(MemoryPool& pool, RecordSizes sizes, double stagger, uint32_t epoch)
      : pool_(pool),
        record_sets_{RecordSet(pool, sizes.full_bytes, stagger),
                     RecordSet(pool, sizes.short_bytes, stagger)},
        epoch_(epoch) {}
  ~Shard() { pool_.CountErasureBytes(-static_cast<int64_t>(erasures_.size() * sizeof(Erasure))); }

  SpinningMutex mutex;
  Turnstile turnstile;  // Orders writes and snapshots. Enter it before locking.

  // For lookups, for which a shared lock is enough, and for snapshots. A key is in one lane at
  // most.
  RecordSet& records(RecordSetId id) { return record_sets_[id]; }

  // Room in the wide lane, set aside so that inserting rows cannot fail. TryReserve and Release
  // need no lock.
  bool TryReserve(size_t rows);
  bool Reserve(size_t rows);
  void Release(size_t rows) { spare_ += static_cast<int64_t>(rows); }
  // Returns memory that neither rows nor reservations need.
  void Trim();

  // Keeps the entries' rows in the wide lane, inserting a placeholder with `flags` for each one
  // that is not in memory. Adds the keys that are still loading to `loading`. False, with no
  // effect, without memory.
  bool Pin(Entries entries, uint8_t flags, std::vector<Key>& loading);
  // The same for an erase, which needs no payloads: rows stay in their lanes, and placeholders are
  // narrow. `loading` gets indexes into `entries`, plus `first_entry`.
  bool PinHeaders(Entries entries, size_t first_entry, std::vector<uint32_t>& loading);
  // Fills the placeholders still loading from the disk's answers, fetched[entry.position].
  void Install(Entries entries, const Records& fetched);
  void Unpin(Entries entries, bool spilled);

  // All end the caller's pins if `pinned`. Otherwise an edit uses up a reservation for each entry.
  void Edit(Entries entries, size_t first_entry, const BatchEditor& editor, bool pinned);
  void Edit(Entries entries, size_t first_entry, const RowEditor& editor, bool pinned,
            bool spilled);
  // Returns how many visible rows went. After PinHeaders, `on_disk` has a form for each entry, and
  // stands in for the rows that are still loading. Otherwise it is empty.
  size_t Erase(Entries entries, const RowTest& only_if, std::span<const RowKind> on_disk,
               bool pinned, bool spilled);

  // Eviction looks at the share `window` of a lane's rows, after its hand.
  void SampleHeat(double window, HeatHistogram& histogram) const;
  // Takes up to the share `quota`, of rows no hotter than `heat`: clean ones leave at once, and
  // dirty ones are copied to `dirty`. Returns how many it took.
  size_t Evict(RecordSetId id, double window, uint8_t heat, double quota, Records& dirty);
  // Removes the rows that are unchanged since Evict copied them, if the disk took them.
  void FinishWriteBack(Entries entries, bool written);

  // Starts a new epoch, and has the lanes capture the rows changed in epoch `capture_since` or
  // later. With `erased`, also lists the keys erased in epoch `since` or later, and keeps track of
  // erasures from now on.
  ShardCut Cut(uint32_t since, uint32_t capture_since, std::atomic<size_t>& backlog_bytes,
               std::vector<Key>* erased);

  // Appends, in hash order, up to `limit` rows whose hash is `first_hash` or more, absent ones
  // included and loading ones not.
  void CopyLowestHashes(uint64_t first_hash, size_t limit, Records& out) const;

  // Keys created here less keys erased here, in either tier.
  KeyCount keys() const { return keys_; }
  void AddKeys(KeyCount count) { keys_ += count; }
  size_t rows_in_memory() const { return rows_in_memory_; }

 private:
  struct Erasure {
    Key key;
    uint32_t epoch;
  };

  RecordSet& wide() { return record_sets_[kWide]; }
  RecordSet& narrow() { return record_sets_[kNarrow]; }
  // In either lane, or null.
  Row* Find(const Entry& entry);
  // Puts the key in the wide lane, from the narrow one or else with `flags`. Uses up a reservation.
  uint32_t Bring(const Entry& entry, uint8_t flags);
  // Readies a row for a BatchEditor: creates it if need be, and serves the snapshot.
  Row& Open(const Entry& entry, uint32_t number, const BatchEditor& editor);
  // Needs room in `to`. Returns the row's new number.
  uint32_t Move(RecordSetId from, uint32_t number, RecordSetId to, uint32_t hash);
  void Remove(RecordSetId id, uint32_t number);
  // Removes or narrows a row that nothing pins, as it deserves.
  void Settle(RecordSetId id, uint32_t number, uint32_t hash, bool spilled);
  // Records a write's change.
  void Mark(Row& row, RowKind row_kind, bool dirty);
  void WarmShortRecords(Entries entries);
  void NoteErasure(Key key);

  MemoryPool& pool_;
  std::array<RecordSet, 2> record_sets_;
  uint32_t epoch_;
  KeyCount keys_;
  size_t rows_in_memory_ = 0;
  std::atomic<int64_t> spare_ = 0;  // The wide lane's capacity, less rows and reservations.

  std::vector<Erasure> erasures_;
  uint32_t erasures_known_since_ = UINT32_MAX;
};

}  // namespace sparsekv
