// Finds many keys at once, without waiting for memory on any one of them.
#pragma once

#include <array>

#include "table/index.h"
#include "table/key_batch.h"

namespace sparsekv {

// What a lookup needs of a shard. Valid under its lock, until its capacity changes.
struct ShardView {
  Buckets buckets;  // Not empty.
  Arena::View records;
  const Arena* arena;
};

// Calls visit(i, number, row) for each entry in order, with `row` null if view_of(entry) does not
// have it. The first `bytes` of each record are prefetched. `visit` may insert and remove rows.
template <typename ViewOf, typename Visitor>
[[gnu::flatten]] void LookUp(Entries entries, size_t bytes, ViewOf view_of, Visitor visit) {
  // Keys pass through four stages, a group at a time. A prefetch that misses the TLB holds up the
  // instructions behind it, so the first touches of a group's pages go back to back, and overlap.
  constexpr size_t kGroup = 16;
  constexpr size_t kRing = 4 * kGroup;
  bytes = std::min<size_t>(bytes, 512);  // Past that, the CPU's own prefetcher has caught on.
  std::array<uint32_t, kRing> guesses;
  std::array<Row*, kRing> rows;

  const auto prefetch_bucket = [&](size_t i) {
    view_of(entries[i]).buckets.Prefetch(entries[i].hash);
  };
  const auto guess = [&](size_t i, const ShardView& view, uint32_t number) {
    guesses[i % kRing] = number;
    rows[i % kRing] = number == kNoRow ? nullptr : &view.records[number];
  };
  const auto try_first_bucket = [&](size_t i) {
    const ShardView& view = view_of(entries[i]);
    guess(i, view, view.buckets.Guess(entries[i].hash, [&](uint32_t rival) {
      PrefetchBytes(&view.records[rival], bytes);
    }));
  };
  const auto prefetch_row = [&](size_t i) {
    if (guesses[i % kRing] == kNoRow) [[unlikely]] {
      const ShardView& view = view_of(entries[i]);
      guess(i, view, view.buckets.Find(entries[i].hash, [](uint32_t) { return true; }));
      if (guesses[i % kRing] == kNoRow) return;
    }
    PrefetchBytes(rows[i % kRing], bytes);
  };
  const auto confirm = [&](size_t i) {
    const ShardView& view = view_of(entries[i]);
    const Key key = entries[i].key;
    uint32_t number = guesses[i % kRing];
    Row* row = number < view.arena->size() ? rows[i % kRing] : nullptr;
    if (row == nullptr || row->key != key) [[unlikely]] {
      number = view.buckets.Find(entries[i].hash,
                                 [&](uint32_t other) { return view.records[other].key == key; });
      row = number == kNoRow ? nullptr : &view.records[number];
    }
    visit(i, number, row);
  };

  const size_t count = entries.size();
  for (size_t i = 0; i < std::min(count, kGroup); ++i) prefetch_bucket(i);
  for (size_t first = 0; first < count + 2 * kGroup; first += kGroup) {
    const size_t end = std::min(first + kGroup, count);
    for (size_t i = first; i < end; ++i) try_first_bucket(i);
    for (size_t i = first; i < end; ++i) PrefetchLine(rows[i % kRing]);
    for (size_t i = end; i < std::min(first + 2 * kGroup, count) && first < count; ++i)
      prefetch_bucket(i);
    // An index below zero wraps, and so fails the same test as one past the end.
    for (size_t i = first; i < first + kGroup; ++i) {
      if (i - kGroup < count) prefetch_row(i - kGroup);
      if (i - 2 * kGroup < count) confirm(i - 2 * kGroup);
    }
  }
}

}  // namespace sparsekv
