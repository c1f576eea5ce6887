// A shard's hash index, from key to record number. It stores no keys: the arena has them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/prefetch.h"
#include "table/arena.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace sparsekv {

inline constexpr uint32_t kNoRow = UINT32_MAX;

struct alignas(64) Bucket {
  static constexpr uint32_t kSlots = 12;

  uint8_t tags[kSlots];  // 0 marks a free slot.
  uint32_t passed;       // How many entries overflowed past this bucket. If 0, a search ends here.
  uint32_t rows[kSlots];

  // One bit for each slot that holds `tag`.
  uint32_t Match(uint8_t tag) const {
#ifdef __SSE2__
    const __m128i all = _mm_load_si128(reinterpret_cast<const __m128i*>(this));
    const __m128i equal = _mm_cmpeq_epi8(all, _mm_set1_epi32(static_cast<int>(tag * 0x01010101U)));
    return _mm_movemask_epi8(equal) & ((1U << kSlots) - 1);
#else
    uint32_t slots = 0;
    for (uint32_t i = 0; i < kSlots; ++i) slots |= uint32_t{tags[i] == tag} << i;
    return slots;
#endif
  }
  // Returns kSlots if this bucket does not have the entry.
  uint32_t SlotOf(uint8_t tag, uint32_t row) const;
};

// A view of an index's buckets, valid until the index is rebuilt. A local copy fits in registers,
// so the compiler need not reload it after each write to a row. `hash` is always the low 32 bits of
// HashKey.
class Buckets {
 public:
  static constexpr size_t kPerBlock = kBlockBytes / sizeof(Bucket);

  Buckets() = default;
  Buckets(const Pages& pages, uint32_t count) : pages_(pages.data()), count_(count) {}

  uint32_t count() const { return count_; }

  // The methods below need count() > 0.

  // Where a search starts, and the tag that it looks for.
  const Bucket& HomeOf(uint32_t hash) const { return At(Home(hash)); }
  static uint8_t Tag(uint32_t hash) { return std::max<uint8_t>(hash, 1); }
  void PrefetchSecond(uint32_t hash) const { PrefetchLine(&At(Next(Home(hash)))); }

  // The first record with a matching tag for which `accept` is true, or kNoRow.
  template <typename Accept>
  uint32_t Find(uint32_t hash, const Accept& accept) const {
    uint32_t at = Home(hash);
    for (uint32_t probes = 0; probes < count_; ++probes, at = Next(at)) {
      const Bucket& bucket = At(at);
      for (uint32_t slots = bucket.Match(Tag(hash)); slots != 0; slots &= slots - 1) {
        const uint32_t row = bucket.rows[std::countr_zero(slots)];
        if (accept(row)) return row;
      }
      if (bucket.passed == 0) break;
    }
    return kNoRow;
  }

  void Insert(uint32_t hash, uint32_t row) const {
    for (uint32_t at = Home(hash);; at = Next(at)) {
      Bucket& bucket = At(at);
      if (const uint32_t free = bucket.Match(0); free != 0) {
        bucket.tags[std::countr_zero(free)] = Tag(hash);
        bucket.rows[std::countr_zero(free)] = row;
        return;
      }
      ++bucket.passed;
    }
  }

  // `row` must be in the index.
  void Erase(uint32_t hash, uint32_t row) const;
  void Renumber(uint32_t hash, uint32_t row, uint32_t new_row) const;

 private:
  uint32_t Home(uint32_t hash) const { return uint64_t{hash} * count_ >> 32; }
  uint32_t Next(uint32_t at) const { return at + 1 == count_ ? 0 : at + 1; }
  Bucket& At(uint32_t at) const {
    return reinterpret_cast<Bucket*>(pages_[at / kPerBlock])[at % kPerBlock];
  }

  std::byte* const* pages_ = nullptr;
  uint32_t count_ = 0;
};

// Owns the buckets, and sizes them. Not thread-safe.
//
// Rebuilding a large index at once would stall a batch. So a full index goes on serving, while each
// call of Grow builds a piece of its successor. Each piece earns the old index room for a few more
// rows, and the successor is complete before those come to 2%.
class Index {
 public:
  // `stagger`, from 0 to 1, shifts the sizes at which the index grows. Each shard has its own, so
  // that the shards take turns at having two indexes.
  Index(MemoryPool& pool, double stagger) : pages_(pool), next_pages_(pool), stagger_(stagger) {}

  Buckets buckets() const { return buckets_; }
  size_t capacity() const { return CapacityOf(buckets_.count()) + extra_capacity_; }
  size_t bytes() const { return pages_.bytes() + next_pages_.bytes(); }

  // Only these two change the capacity, or invalidate buckets().
  bool Grow(size_t rows, const Arena& arena);
  void Shrink(size_t rows, const Arena& arena);

  // Forgets the record `number`, and gives that number to the arena's last record. Call it before
  // the arena changes.
  void Remove(uint32_t number, const Arena& arena);

 private:
  // Fuller than 80%, too many entries lie outside their first bucket.
  static size_t CapacityOf(size_t buckets) { return buckets * Bucket::kSlots * 4 / 5; }
  size_t BucketsFor(size_t rows) const;
  bool StartSuccessor(size_t bucket_count);
  // Clears or fills in `work` buckets or records. A successor that is complete takes over.
  void BuildSuccessor(size_t work, const Arena& arena);

  Pages pages_;
  Pages next_pages_;
  double stagger_;
  Buckets buckets_;
  size_t extra_capacity_ = 0;
  // The successor, if it has any buckets. It has the records below `indexed_`.
  Buckets next_;
  uint32_t cleared_ = 0;
  uint32_t indexed_ = 0;
};

}  // namespace sparsekv
