// The rows in memory of one range of partitions, under one lock.
//
// A shard has two record sets, and a key is in at most one. Wide records have room for a full row,
// and every write except an erase works on them. Narrow records save memory for rows that are not
// full: short rows, waiting keys and absent keys. Such a row moves to the narrow set once nothing
// pins it, if that set can grow.
#pragma once

#include <absl/functional/function_ref.h>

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

// A shard's state at a snapshot's cut.
struct ShardCut {
  uint32_t epoch = 0;
  KeyCount keys;
  // Whether the shard still knew every key erased since the requested epoch.
  bool knows_erasures = false;
};

// Callers take `mutex` themselves. In all methods, `spilled` is the value of Table::spilled().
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

  // For lookups and snapshots. Only Table::ReadInOrder calls it with the lock shared, and changes
  // nothing.
  RecordSet& records(RecordSetId id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return record_sets_[id];
  }

  // Reservations set aside wide records, so that inserting rows later cannot fail. TryReserve only
  // takes spare capacity, and Reserve also grows the set.
  bool TryReserve(size_t rows);
  bool Reserve(size_t rows) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void Release(size_t rows) { spare_ += static_cast<int64_t>(rows); }
  // Gives the pool back the memory that neither rows nor reservations need.
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // Pins the entries' rows, and inserts a wide placeholder with `flags` for each key that is not in
  // memory. With `widen`, narrow records move to the wide set. Appends the keys that must be read
  // from disk to `loading`. Returns false, and pins nothing, if memory runs out or a pin count
  // would overflow.
  bool Pin(Entries entries, uint8_t flags, bool widen, std::vector<Key>& loading)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // Like Pin, for an erase, which needs no payloads: rows stay in their record sets, and
  // placeholders are narrow. `loading` gets indexes into the whole batch, in which entries[0] has
  // the index `first_entry`.
  bool PinHeaders(Entries entries, size_t first_entry, std::vector<uint32_t>& loading)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // Fills each placeholder that is still loading with its row from disk, fetched[entry.position].
  void Install(Entries entries, const Records& fetched) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void Unpin(Entries entries, bool spilled) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // If `pinned`, Edit and Erase release the caller's pins. Otherwise Edit uses up one reservation
  // for each entry.
  void Edit(Entries entries, size_t first_entry, const BatchEditor& editor, bool pinned,
            Places remembered) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void Edit(Entries entries, size_t first_entry, const RowEditor& editor, bool pinned, bool spilled,
            Places remembered) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // Returns how many visible rows it erased. `on_disk` is empty unless PinHeaders came first. Then
  // on_disk[i] is the row kind on disk of entries[i], and is used if that row is still loading.
  size_t Erase(Entries entries, const RowTest& only_if, std::span<const RowKind> on_disk,
               bool pinned, bool spilled) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // Adds a sample to `histogram`: the fraction `window` of each record set, starting at its hand.
  // Pinned rows are left out.
  void SampleHeat(double window, HeatHistogram& histogram) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // Moves the hand over the next `count` records, and evicts the unpinned ones that pass `test`.
  // Clean rows are removed at once. Dirty rows are marked with kWriting and added to `dirty`, and
  // stay until FinishWriteBack. Returns how many rows it chose.
  using EvictionTest = absl::FunctionRef<bool(const Row&)>;
  size_t Evict(RecordSetId id, size_t count, EvictionTest test, std::vector<Key>& dirty)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // Call it after trying to write Evict's dirty rows to disk. If `written`, the rows that have not
  // changed since become clean, and are removed unless pinned.
  void FinishWriteBack(Entries entries, bool written) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // Starts a new epoch, and starts capturing the dirty rows that changed in epoch `since` or
  // later. If `erased` is not null, appends the keys erased since then, provided that all are
  // known, and tracks erasures from now on.
  ShardCut Cut(uint32_t since, std::atomic<size_t>& backlog_bytes, std::vector<Key>* erased)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // Calls `visit` with each record of a set and its number, under the lock. It releases the lock
  // every so often, and whenever `visit` returns false, and then calls `unlocked`. A record that
  // stays in the set throughout is visited at least once. `visit` may remove its own record.
  Status Walk(RecordSetId id, absl::FunctionRef<bool(uint32_t, Row&)> visit,
              absl::FunctionRef<Status()> unlocked = OkStatus) ABSL_LOCKS_EXCLUDED(mutex);
  // Calls `visit` at least once with each key that stays in memory throughout, in either record
  // set. `unlocked` is as for Walk. Calls must not overlap.
  void ListKeys(absl::FunctionRef<void(Key)> visit, absl::FunctionRef<void()> unlocked)
      ABSL_LOCKS_EXCLUDED(mutex);
  // Copies each entry's record to rows[entry.position], unless it is not in memory or is loading.
  void CopyRecords(Entries entries, Records& rows) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // These two serve Table::ReturnSomeRows. The entries must be pinned.
  void MarkDirty(Entries entries) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // Removes the records of absent keys, which only a table that has spilled needs.
  void ForgetAbsentKeys() ABSL_LOCKS_EXCLUDED(mutex);

  // Keys created minus keys erased, whether in memory or on disk. Only the sum over a table's
  // shards is meaningful, since Table adds the keys that it puts straight on disk to shard 0.
  KeyCount keys() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { return keys_; }
  void AddKeys(KeyCount count) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { keys_ += count; }
  size_t rows_in_memory() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { return rows_in_memory_; }

 private:
  struct Erasure {
    Key key;
    uint32_t epoch;
  };

  RecordSet& wide() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { return record_sets_[kWide]; }
  RecordSet& narrow() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { return record_sets_[kNarrow]; }
  // Looks in both record sets. Null if the key is in neither.
  Row* Find(const Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // Moves the key's narrow record to the wide set, or else inserts a wide record with `flags`. Uses
  // up a reservation, and returns the record's number.
  uint32_t BringToWide(const Entry& entry, uint8_t flags) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // The slow path of a batch edit: hands the old value to a snapshot that needs it, and creates the
  // row if it is missing.
  Row& PrepareForBatchEdit(const Entry& entry, uint32_t number, const BatchEditor& editor)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // Needs room in `to`. Returns the row's new number.
  uint32_t Move(RecordSetId from, uint32_t number, RecordSetId to, uint32_t hash)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void Remove(RecordSetId id, uint32_t number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // Acts only on an unpinned row that is not full. Removes it if it holds nothing worth keeping,
  // and otherwise tries to move it to the narrow set.
  void RemoveOrNarrow(RecordSetId id, uint32_t number, uint32_t hash, bool spilled)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // Sets a written row's flags and epoch, and updates the shard's counts.
  void NoteWrite(Row& row, RowKind row_kind, bool dirty) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void PrefetchNarrowRecords(Entries entries) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void NoteErasure(Key key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  MemoryPool& pool_;
  std::array<RecordSet, 2> record_sets_ ABSL_GUARDED_BY(mutex);
  uint32_t epoch_ ABSL_GUARDED_BY(mutex);
  KeyCount keys_ ABSL_GUARDED_BY(mutex);
  size_t rows_in_memory_ ABSL_GUARDED_BY(mutex) = 0;
  std::atomic<int64_t> spare_ = 0;  // The wide set's capacity, minus its records and reservations.
  // During ListKeys: the keys that have changed record sets, which its walks may have missed.
  std::vector<Key> moved_ ABSL_GUARDED_BY(mutex);
  bool listing_ ABSL_GUARDED_BY(mutex) = false;

  // Erased keys, for incremental saves. The list is complete from the epoch erasures_known_since_.
  std::vector<Erasure> erasures_ ABSL_GUARDED_BY(mutex);
  uint32_t erasures_known_since_ ABSL_GUARDED_BY(mutex) = UINT32_MAX;
};

}  // namespace sparsekv
