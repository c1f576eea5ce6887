// Finds many keys at once, with prefetches that overlap their cache misses.
#pragma once

#include <array>

#include "table/index.h"
#include "table/key_batch.h"

namespace sparsekv {

// What a lookup needs of a shard. Valid under its lock, until its capacity changes.
struct ShardView {
  Buckets buckets;  // Must have at least one bucket.
  Arena::View records;
};

struct Probe {
  const ShardView* view;
  uint32_t hash;
};

// Looks up at most kMaxKeys keys in two passes. The constructor reads buckets and guesses each
// key's row. Run reads the rows, and checks the guesses. A core can have only so many cache misses
// in flight; two short loops keep it at that limit, and one long loop does not.
//
// `Keys` provides key(i), probe(i), ViewOf(probe) and Holds(number). ViewOf returns the probe's
// shard view, and lets a lookup within one shard keep that view in registers. Holds says whether a
// guessed record number is still valid.
template <typename Keys>
class Lookup {
 public:
  static constexpr size_t kMaxKeys = 1024;

  Lookup(Keys keys, size_t count) : keys_(keys), count_(count) { GuessRows(); }
  // Skips the first pass, and takes guess(i) as key i's record number. Any number will do, since
  // Run checks it.
  template <typename Guess>
  Lookup(Keys keys, size_t count, const Guess& guess) : keys_(keys), count_(count) {
    for (size_t i = 0; i < count; ++i) {
      const uint32_t number = guess(i);
      const bool held = keys.Holds(number);
      numbers_[i] = held ? number : kNoRow;
      rows_[i] = held ? &keys.ViewOf(keys.probe(i)).records[number] : &dummy_.header;
    }
    std::fill_n(&rows_[count], kRowsAhead, &dummy_.header);
  }

  // Calls visit(i, number, row) for each key in order, with `row` null if the key is not found. The
  // first `bytes` of each record are prefetched. `visit` may insert and remove rows.
  template <typename Visitor>
  [[gnu::always_inline]] void Run(size_t bytes, Visitor visit) {
    bytes = std::min(bytes, kMaxPrefetchedBytes);
    const size_t count = count_;
    const Keys keys = keys_;
    for (size_t i = 0; i < std::min(kRowsAhead, count); ++i) PrefetchBytes(rows_[i], bytes);
    for (size_t i = 0; i < count; ++i) {
      PrefetchBytes(rows_[i + kRowsAhead], bytes);
      Row* row = rows_[i];
      uint32_t number = numbers_[i];
      if (row->key != keys.key(i) || !keys.Holds(number)) [[unlikely]] {
        std::tie(number, row) = Search(keys.key(i), keys.probe(i));
        numbers_[i] = number;
      }
      visit(i, number, row);
    }
  }

  // After Run: the number that it gave `visit` for each key.
  std::span<const uint32_t> numbers() const { return std::span(numbers_).first(count_); }

 private:
  // Beyond this many bytes of a record, the CPU's own prefetcher takes over.
  static constexpr size_t kMaxPrefetchedBytes = 512;
  static constexpr size_t kRowsAhead = 32;
  static constexpr size_t kBucketsAhead = 64;
  // A prefetch that misses the TLB holds up the instructions behind it. So buckets are prefetched
  // this many at a time, back to back, and their TLB misses overlap.
  static constexpr size_t kBucketGroup = 16;

  [[gnu::noinline]] static std::pair<uint32_t, Row*> Search(Key key, Probe probe) {
    const Arena::View records = probe.view->records;
    const uint32_t number = probe.view->buckets.Find(
        probe.hash, [&](uint32_t other) { return records[other].key == key; });
    return {number, number == kNoRow ? nullptr : &records[number]};
  }

  // Guesses each key's row from the buckets' tags. It reads a row only to choose between two
  // matching tags. About one guess in fifty is wrong.
  [[gnu::noinline, gnu::flatten]] void GuessRows() {
    // Another record in the same bucket whose tag matches key `place`.
    struct SecondMatch {
      uint32_t place;
      uint32_t number;
      Row* row;
    };
    constexpr size_t kRing = 2 * kBucketsAhead;
    std::array<const ShardView*, kRing> views;
    std::array<const Bucket*, kRing> buckets{};
    std::array<uint32_t, kRing> hashes;
    // Keys that may have overflowed from their first bucket.
    std::array<uint16_t, kMaxKeys> displaced;
    std::array<SecondMatch, kMaxKeys> second_matches;
    size_t displaced_count = 0;
    size_t second_match_count = 0;
    const size_t count = count_;
    const Keys keys = keys_;

    const auto start = [&](size_t i) {
      const Probe probe = keys.probe(i);
      views[i % kRing] = probe.view;
      hashes[i % kRing] = probe.hash;
      buckets[i % kRing] = &probe.view->buckets.HomeOf(probe.hash);
    };
    const auto finish = [&](uint32_t i) {
      const Probe probe{views[i % kRing], hashes[i % kRing]};
      const Bucket* bucket = buckets[i % kRing];
      const ShardView& view = keys.ViewOf(probe);
      const uint32_t slots = bucket->Match(Buckets::Tag(probe.hash));
      if (slots == 0) [[unlikely]] {
        rows_[i] = &dummy_.header;
        numbers_[i] = kNoRow;
        if (bucket->passed == 0) return;
        view.buckets.PrefetchSecond(probe.hash);
        displaced[displaced_count++] = i;
        return;
      }
      rows_[i] = &view.records[numbers_[i] = bucket->rows[std::countr_zero(slots)]];
      if (const uint32_t others = slots & (slots - 1); others != 0) [[unlikely]] {
        const uint32_t number = bucket->rows[std::countr_zero(others)];
        second_matches[second_match_count++] = {i, number, &view.records[number]};
        PrefetchLine(&view.records[number]);
      }
    };
    std::fill_n(&rows_[count], kRowsAhead, &dummy_.header);
    for (size_t first = 0; first < count + kBucketsAhead; first += kBucketGroup) {
      if (first < count) {
        for (size_t i = first; i < std::min(first + kBucketGroup, count); ++i) start(i);
#pragma GCC unroll 16
        for (size_t i = 0; i < kBucketGroup; ++i) PrefetchLine(buckets[first % kRing + i]);
      }
      if (first < kBucketsAhead) continue;
      for (size_t i = first - kBucketsAhead;
           i < std::min(first - kBucketsAhead + kBucketGroup, count); ++i)
        finish(i);
    }

    for (const size_t i : std::span(displaced).first(displaced_count)) {
      const auto [view, hash] = keys.probe(i);
      numbers_[i] = view->buckets.Find(hash, [](uint32_t) { return true; });
      if (numbers_[i] != kNoRow) rows_[i] = &view->records[numbers_[i]];
    }
    for (const auto& [i, number, row] : std::span(second_matches).first(second_match_count)) {
      const bool right = row->key == keys.key(i);
      rows_[i] = right ? row : rows_[i];
      numbers_[i] = right ? number : numbers_[i];
    }
  }

  const Keys keys_;
  const size_t count_;
  // The guess for a key with no matching tag, so that prefetching needs no check for null.
  struct {
    Row header{};
    std::array<std::byte, kMaxPrefetchedBytes> rest;
  } dummy_;
  std::array<Row*, kMaxKeys + kRowsAhead> rows_;
  std::array<uint32_t, kMaxKeys> numbers_;
};

}  // namespace sparsekv
