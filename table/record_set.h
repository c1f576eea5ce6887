// A shard's records of one size: an arena, its index, and a snapshot's progress through them.
#pragma once

#include <absl/base/thread_annotations.h>

#include <atomic>
#include <optional>

#include "table/lookup.h"

namespace sparsekv {

// Not thread-safe: the shard's lock guards it.
class RecordSet {
 public:
  RecordSet(MemoryPool& pool, size_t record_bytes, double stagger)
      : index_(pool, stagger), arena_(pool, record_bytes) {}

  Row& operator[](uint32_t number) const { return arena_[number]; }
  uint32_t size() const { return arena_.size(); }
  size_t capacity() const { return std::min(arena_.capacity(), index_.capacity()); }
  size_t record_bytes() const { return arena_.record_bytes(); }
  size_t bytes() const { return arena_.bytes() + index_.bytes(); }
  // The set must not be empty.
  ShardView view() const { return {index_.buckets(), arena_.view()}; }

  // Calls visit(i, number, row) for each entry, as Lookup::Run does. The capacity must not change
  // meanwhile. `visit` may need the caller's lock, which clang cannot see from here.
  template <typename Visitor>
  [[gnu::flatten]] void Visit(Entries entries, size_t bytes, Visitor visit,
                              Places remembered = {}) const ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (index_.capacity() == 0) {
      for (size_t i = 0; i < entries.size(); ++i) visit(i, kNoRow, static_cast<Row*>(nullptr));
      return;
    }
    constexpr size_t kRun = Lookup<Keys>::kMaxKeys;
    for (size_t first = 0; first < entries.size(); first += kRun) {
      const Keys keys{&entries[first], view(), &arena_};
      const size_t count = std::min(kRun, entries.size() - first);
      const auto recall = [&](size_t i) { return remembered[keys.entries[i].position]; };
      Lookup lookup = remembered.empty() ? Lookup(keys, count) : Lookup(keys, count, recall);
      lookup.Run(bytes, [&](size_t i, uint32_t number, Row* row)
                            ABSL_NO_THREAD_SAFETY_ANALYSIS { visit(first + i, number, row); });
    }
  }
  // Returns the record's number, or kNoRow.
  uint32_t Find(const Entry& entry) const;

  bool Grow(size_t records);
  void Shrink(size_t records);
  // Needs spare capacity. The caller fills in the record.
  uint32_t Insert(uint32_t hash) {
    const uint32_t number = arena_.Append();
    index_.buckets().Insert(hash, number);
    return number;
  }
  // Moves the last record into the hole, which changes that record's number.
  void Remove(uint32_t number);

  // Starts a snapshot's capture of the dirty rows that last changed in the epochs [since, until).
  // Walk collects them in order. If a write reaches one first, the old value is handed over: copied
  // to a side buffer, with its size added to `backlog_bytes`.
  void StartCapture(uint32_t since, uint32_t until, std::atomic<size_t>& backlog_bytes);
  bool capturing() const { return capture_.has_value(); }
  bool Captures(const Row& row) const {
    return capture_ && row.dirty() && row.epoch >= capture_->since && row.epoch < capture_->until;
  }
  // Saves the row's old value if the snapshot still needs it. So that no row is captured twice, the
  // caller must then change the row's epoch, mark it clean, or move it below the cursor.
  void HandOverIfCaptured(uint32_t number);
  // Looks at the next `count` records, and appends the captured ones to `out`. Returns false once
  // it has reached the end.
  bool Walk(size_t count, Records& out);
  size_t handed_over_bytes() const { return capture_ ? capture_->handed_over.bytes() : 0; }
  // Moves up to `max_count` handed-over rows to `out`. An emptied side buffer is freed only if it
  // is larger than `kept_bytes`, since faulting in new pages costs more than copying the rows.
  void TakeHandedOver(size_t max_count, size_t kept_bytes, Records& out);
  void EndCapture();

  // Eviction sweeps the arena like a clock's hand: the next record to look at, and the laps so far.
  uint32_t hand = 0;
  uint32_t laps = 0;

 private:
  struct Keys {
    const Entry* entries;
    ShardView view;
    const Arena* arena;

    Key key(size_t i) const { return entries[i].key; }
    Probe probe(size_t i) const { return {&view, entries[i].hash}; }
    const ShardView& ViewOf(Probe /*probe*/) const { return view; }
    // A removal leaves a stale copy of the last record past the end, whose key would still match.
    bool Holds(uint32_t number) const { return number < arena->size(); }
  };

  struct Capture {
    uint32_t since;
    uint32_t until;
    uint32_t cursor;  // Walk has passed the rows below it.
    Records handed_over;
    std::atomic<size_t>* backlog_bytes;
  };

  Index index_;
  Arena arena_;
  std::optional<Capture> capture_;
};

}  // namespace sparsekv
