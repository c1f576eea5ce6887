#include "table/index.h"

#include <array>

#include "table/partition.h"

namespace sparsekv {
namespace {

// Keeps the index between 62% and 80% full, which is 6.7 to 8.7 bytes a row.
constexpr double kGrowth = 1.3;

}  // namespace

uint32_t Bucket::SlotOf(uint8_t tag, uint32_t row) const {
  for (uint32_t slots = Match(tag); slots != 0; slots &= slots - 1) {
    if (rows[std::countr_zero(slots)] == row) return std::countr_zero(slots);
  }
  return kSlots;
}

void Buckets::Erase(uint32_t hash, uint32_t row) const {
  for (uint32_t at = Home(hash);; at = Next(at)) {
    Bucket& bucket = At(at);
    if (const uint32_t slot = bucket.SlotOf(Tag(hash), row); slot != Bucket::kSlots) {
      bucket.tags[slot] = 0;
      return;
    }
    --bucket.passed;
  }
}

void Buckets::Renumber(uint32_t hash, uint32_t row, uint32_t new_row) const {
  for (uint32_t at = Home(hash);; at = Next(at)) {
    if (const uint32_t slot = At(at).SlotOf(Tag(hash), row); slot != Bucket::kSlots) {
      At(at).rows[slot] = new_row;
      return;
    }
  }
}

size_t Index::BucketsFor(size_t rows) const {
  if (rows == 0) return 0;
  double buckets = 1 + (kGrowth - 1) * stagger_;
  while (CapacityOf(static_cast<size_t>(buckets)) < rows) buckets *= kGrowth;
  return static_cast<size_t>(buckets);
}

bool Index::Grow(size_t rows, const Arena& arena) {
  return rows <= capacity() || Rebuild(BucketsFor(rows), arena);
}

void Index::Shrink(size_t rows, const Arena& arena) {
  if (rows < capacity() / 2) Rebuild(BucketsFor(rows + rows / 8), arena);
}

bool Index::Rebuild(size_t count, const Arena& arena) {
  Pages pages(pool_);
  if (!pages.Resize(count * sizeof(Bucket))) return false;
  pages_.Swap(pages);
  for (size_t at = 0; at < count; at += Buckets::kPerBlock) {
    std::memset(pages_[at / Buckets::kPerBlock], 0,
                std::min(count - at, Buckets::kPerBlock) * sizeof(Bucket));
  }
  const Buckets buckets = buckets_ = Buckets(pages_, count);
  const Arena::View records = arena.view();

  constexpr uint32_t kAhead = 64;
  std::array<uint32_t, kAhead> hashes{};
  const uint32_t size = arena.size();
  for (uint32_t i = 0; i < size + kAhead; ++i) {
    uint32_t& hash = hashes[i % kAhead];
    if (i >= kAhead) buckets.Insert(hash, i - kAhead);
    if (i >= size) continue;
    if (i + 2 * kAhead < size) PrefetchLine(&records[i + 2 * kAhead]);
    hash = HashKey(records[i].key);
    PrefetchLine(&buckets.HomeOf(hash));
  }
  return true;
}

}  // namespace sparsekv
