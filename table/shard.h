// The rows in memory of one range of partitions: one lock, one index, one arena.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <vector>

#include "table/lookup.h"
#include "table/turnstile.h"

namespace sparsekv {

// Changes rows for a write. It runs under a shard's lock, and cannot fail.
class RowEditor {
 public:
  // For each call of Edit: few enough that its work overlaps the prefetches.
  static constexpr size_t kMaxRows = 8;

  virtual ~RowEditor() = default;
  // Gives a new row its first value, before Edit sees it.
  virtual void Initialize(Key key, std::byte* payload) const = 0;
  // payloads[i] belongs to the batch's entry `first_entry + i`.
  virtual void Edit(size_t first_entry, std::span<std::byte* const> payloads) const = 0;
};

// Bytes of rows, by heat.
using HeatHistogram = std::array<uint64_t, UINT8_MAX + 1>;

// What a shard says of the instant at which a snapshot cut it.
struct ShardCut {
  uint32_t epoch = 0;
  int64_t rows = 0;
  bool knows_erasures = false;
};

// Hold `mutex` for every call that does not say otherwise.
class alignas(64) Shard {
 public:
  Shard(MemoryPool& pool, size_t record_bytes, double stagger, uint32_t epoch)
      : pool_(pool), index_(pool, stagger), arena_(pool, record_bytes), epoch_(epoch) {}
  ~Shard() { pool_.CountErasureBytes(-static_cast<int64_t>(erasures_.size() * sizeof(Erasure))); }

  SpinningMutex mutex;
  Turnstile turnstile;  // Orders writes and snapshots. Enter it before locking.

  // A shared lock is enough for these two. view() needs a record to be there.
  ShardView view() const { return {index_.buckets(), arena_.view(), &arena_}; }
  // With placeholders and tombstones.
  size_t records() const { return arena_.size(); }

  // LookUp, in this shard.
  template <typename Visitor>
  void Visit(Entries entries, size_t bytes, Visitor visit) {
    if (index_.capacity() != 0) {
      LookUp(
          entries, bytes, [own = view()](const Entry&) -> const ShardView& { return own; }, visit);
      return;
    }
    for (size_t i = 0; i < entries.size(); ++i) visit(i, kNoRow, static_cast<Row*>(nullptr));
  }

  // Room for new rows, set aside so that inserting them cannot fail. TryReserve and Release need
  // no lock.
  bool TryReserve(size_t rows);
  bool Reserve(size_t rows);
  void Release(size_t rows) { spare_ += static_cast<int64_t>(rows); }
  // Returns memory that neither rows nor reservations need.
  void Trim();

  // Keeps the entries' rows in memory, inserting a placeholder with `flags` for each one that is
  // not. Adds the keys that are still loading to `loading`. False, with no effect, without memory.
  bool Pin(Entries entries, uint8_t flags, std::vector<Key>& loading);
  // Fills the placeholders still loading from the disk's answers, fetched[entry.position].
  void Install(Entries entries, const Records& fetched);
  void Unpin(Entries entries, bool spilled);

  // Both end the caller's pins if `pinned`. Otherwise Edit uses up a reservation for each entry.
  void Edit(Entries entries, size_t first_entry, const RowEditor& editor, bool pinned);
  void Erase(Entries entries, bool pinned, bool spilled);

  // Eviction looks at the `window` rows after a hand that goes round the arena.
  void SampleHeat(size_t window, HeatHistogram& histogram) const;
  // Takes up to `quota` rows no hotter than `heat`: clean ones leave at once, and dirty ones are
  // copied to `dirty`. Returns how many it took.
  size_t Evict(size_t window, uint8_t heat, size_t quota, Records& dirty);
  // Removes the rows that are unchanged since Evict copied them, if the disk took them.
  void FinishWriteBack(Entries entries, bool written);

  // Starts a new epoch, and captures the dirty rows changed in epoch `since` or later: whoever is
  // about to change one before Walk has reached it hands the old value over first, and adds its
  // size to `backlog_bytes`. With `erased`, also lists the keys erased since then, and keeps track
  // of erasures from now on.
  ShardCut Cut(uint32_t since, std::atomic<size_t>& backlog_bytes, std::vector<Key>* erased);
  // Appends the captured rows among the next `count`. False once it has passed them all.
  bool Walk(size_t count, Records& out);
  size_t handed_over_bytes() const { return capture_ ? capture_->handed_over.bytes() : 0; }
  // Keeps an emptied buffer of up to `kept_bytes`, since new pages cost more than the copying.
  void TakeHandedOver(size_t max_count, size_t kept_bytes, Records& out);
  void EndCapture();

  // Appends, in hash order, up to `limit` rows whose hash is `first_hash` or more, absent ones
  // included and loading ones not.
  void CopyLowestHashes(uint64_t first_hash, size_t limit, Records& out) const;

  // Rows created here less rows erased here, in either tier.
  int64_t rows() const { return rows_; }
  void AddRows(int64_t count) { rows_ += count; }
  size_t rows_in_memory() const { return rows_in_memory_; }
  size_t bytes() const { return arena_.bytes() + index_.bytes(); }

 private:
  struct Capture {
    uint32_t since;
    uint32_t cursor;  // Walk has passed the rows below it.
    Records handed_over;
    std::atomic<size_t>* backlog_bytes;
  };
  struct Erasure {
    Key key;
    uint32_t epoch;
  };

  size_t capacity() const { return std::min(arena_.capacity(), index_.capacity()); }
  // Uses up one reservation.
  uint32_t Insert(const Entry& entry, uint8_t flags);
  // The last row fills the hole.
  void Remove(uint32_t number);
  void RemoveIfUseless(uint32_t number, bool spilled);
  bool Captured(const Capture& capture, const Row& row) const {
    return row.dirty() && row.epoch >= capture.since && row.epoch < epoch_;
  }
  void HandOverIfCaptured(uint32_t number);
  void NoteErasure(Key key);

  MemoryPool& pool_;
  Index index_;
  Arena arena_;
  uint32_t epoch_;
  int64_t rows_ = 0;
  size_t rows_in_memory_ = 0;
  std::atomic<int64_t> spare_ = 0;  // capacity(), less rows and reservations.

  uint32_t hand_ = 0;
  uint32_t laps_ = 0;

  std::optional<Capture> capture_;
  std::vector<Erasure> erasures_;
  uint32_t erasures_known_since_ = UINT32_MAX;
};

}  // namespace sparsekv
