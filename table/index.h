// A shard's hash index, from key to record number. It stores no keys: the arena has them.
#pragma once

#include <bit>
#include <cstdint>

#include "table/arena.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace sparsekv {

inline constexpr uint32_t kNoRow = UINT32_MAX;

// Not thread-safe. `hash` is always the low half of HashKey.
class Index {
 public:
  // Indexes with different `stagger`, from 0 to 1, grow at different sizes, so that no batch
  // rebuilds them all.
  Index(MemoryPool& pool, double stagger) : pool_(pool), pages_(pool), stagger_(stagger) {}

  size_t capacity() const { return CapacityOf(buckets_); }
  size_t bytes() const { return pages_.bytes(); }

  // Both rebuild from `arena` when the size changes.
  bool Grow(size_t rows, const Arena& arena);
  void Shrink(size_t rows, const Arena& arena);

  // The rest need capacity() > 0.

  void Prefetch(uint32_t hash) const { __builtin_prefetch(&At(Home(hash))); }

  // The first record with a matching tag for which `accept` is true, or kNoRow.
  template <typename Accept>
  uint32_t Find(uint32_t hash, const Accept& accept) const {
    uint32_t at = Home(hash);
    for (uint32_t probes = 0; probes < buckets_; ++probes, at = Next(at)) {
      const Bucket& bucket = At(at);
      for (uint32_t slots = bucket.Match(Tag(hash)); slots != 0; slots &= slots - 1) {
        const uint32_t row = bucket.rows[std::countr_zero(slots)];
        if (accept(row)) return row;
      }
      if (bucket.passed == 0) break;
    }
    return kNoRow;
  }

  void Insert(uint32_t hash, uint32_t row) {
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
  void Erase(uint32_t hash, uint32_t row);
  void Renumber(uint32_t hash, uint32_t row, uint32_t new_row);

 private:
  static constexpr uint32_t kSlots = 12;

  struct alignas(64) Bucket {
    uint8_t tags[kSlots];  // 0 marks a free slot.
    uint32_t passed;       // Entries that found this bucket full. At 0, a search stops here.
    uint32_t rows[kSlots];

    // One bit for each slot that holds `tag`.
    uint32_t Match(uint8_t tag) const {
#ifdef __SSE2__
      const __m128i all = _mm_load_si128(reinterpret_cast<const __m128i*>(this));
      const __m128i equal = _mm_cmpeq_epi8(all, _mm_set1_epi8(static_cast<char>(tag)));
      return _mm_movemask_epi8(equal) & ((1U << kSlots) - 1);
#else
      uint32_t slots = 0;
      for (uint32_t i = 0; i < kSlots; ++i) slots |= uint32_t{tags[i] == tag} << i;
      return slots;
#endif
    }
    // kSlots if it is not here.
    uint32_t SlotOf(uint8_t tag, uint32_t row) const;
  };
  static constexpr size_t kBucketsPerBlock = kBlockBytes / sizeof(Bucket);

  // Fuller than 80%, too many entries lie outside their first bucket, which alone is prefetched.
  static size_t CapacityOf(size_t buckets) { return buckets * kSlots * 4 / 5; }
  static uint8_t Tag(uint32_t hash) { return (hash & 0xff) + ((hash & 0xff) == 0 ? 1 : 0); }
  uint32_t Home(uint32_t hash) const { return uint64_t{hash} * buckets_ >> 32; }
  uint32_t Next(uint32_t at) const { return at + 1 == buckets_ ? 0 : at + 1; }
  Bucket& At(uint32_t at) const {
    return reinterpret_cast<Bucket*>(pages_[at / kBucketsPerBlock])[at % kBucketsPerBlock];
  }

  size_t BucketsFor(size_t rows) const;
  bool Rebuild(size_t buckets, const Arena& arena);

  MemoryPool& pool_;
  Pages pages_;
  double stagger_;
  uint32_t buckets_ = 0;
};

}  // namespace sparsekv
