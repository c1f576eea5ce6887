// A shard's records of one size: an arena, its index, and a snapshot's place in them.
#pragma once

#include <atomic>
#include <optional>

#include "table/lookup.h"

namespace sparsekv {

// Not thread-safe.
class RecordSet {
 public:
  RecordSet(MemoryPool& pool, size_t record_bytes, double stagger)
      : index_(pool, stagger), arena_(pool, record_bytes) {}

  Row& operator[](uint32_t number) const { return arena_[number]; }
  uint32_t size() const { return arena_.size(); }
  size_t capacity() const { return std::min(arena_.capacity(), index_.capacity()); }
  size_t record_bytes() const { return arena_.record_bytes(); }
  size_t bytes() const { return arena_.bytes() + index_.bytes(); }
  // Needs a record to be there.
  ShardView view() const { return {index_.buckets(), arena_.view()}; }

  // Lookup::Run, in this lane. Its capacity must not change meanwhile.
  template <typename Visitor>
  [[gnu::flatten]] void Visit(Entries entries, size_t bytes, Visitor visit) const {
    if (index_.capacity() == 0) {
      for (size_t i = 0; i < entries.size(); ++i) visit(i, kNoRow, static_cast<Row*>(nullptr));
      return;
    }
    constexpr size_t kRun = Lookup<Keys>::kMaxKeys;
    for (size_t first = 0; first < entries.size(); first += kRun) {
      Lookup(Keys{&entries[first], view(), &arena_}, std::min(kRun, entries.size() - first))
          .Run(bytes, [&](size_t i, uint32_t number, Row* row) { visit(first + i, number, row); });
    }
  }
  // Or kNoRow.
  uint32_t Find(const Entry& entry) const;

  bool Grow(size_t records);
  void Shrink(size_t records);
  // Needs room. The caller fills in the record.
  uint32_t Insert(uint32_t hash) {
    const uint32_t number = arena_.Append();
    index_.buckets().Insert(hash, number);
    return number;
  }
  // The last row fills the hole.
  void Remove(uint32_t number);

  // Captures the dirty rows changed in the epochs [since, until): whoever is about to change one
  // before Walk has reached it hands the old value over first, and adds its size to
  // `backlog_bytes`.
  void StartCapture(uint32_t since, uint32_t until, std::atomic<size_t>& backlog_bytes);
  bool capturing() const { return capture_.has_value(); }
  bool Captures(const Row& row) const {
    return capture_ && row.dirty() && row.epoch >= capture_->since && row.epoch < capture_->until;
  }
  // The caller then changes the row's epoch, cleans it or moves it below the cursor, so that no row
  // is captured twice.
  void HandOverIfCaptured(uint32_t number);
  // Appends the captured rows among the next `count`. False once it has passed them all.
  bool Walk(size_t count, Records& out);
  size_t handed_over_bytes() const { return capture_ ? capture_->handed_over.bytes() : 0; }
  // Keeps an emptied buffer of up to `kept_bytes`, since new pages cost more than the copying.
  void TakeHandedOver(size_t max_count, size_t kept_bytes, Records& out);
  void EndCapture();

  // Eviction's hand, which goes round the arena.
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
    // A removal leaves a stale copy of the last row.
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
