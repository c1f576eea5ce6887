#include "table/index.h"

#include <array>
#include <utility>

#include "table/partition.h"

namespace sparsekv {
namespace {

// Keeps the index between 62% and 80% full, which is 6.7 to 8.7 bytes a row.
constexpr double kGrowth = 1.3;
// How many records a successor takes in, for each row that the full index accepts meanwhile.
constexpr size_t kWorkPerExtraRow = 64;
// About a millisecond's work. An index with fewer rows is rebuilt at once.
constexpr size_t kLeastWork = 32 * 1024;

void InsertRecords(Buckets buckets, Arena::View records, uint32_t begin, uint32_t end) {
  constexpr uint32_t kAhead = 64;
  std::array<uint32_t, kAhead> hashes{};
  for (uint32_t i = begin; i < end + kAhead; ++i) {
    uint32_t& hash = hashes[i % kAhead];
    if (i >= begin + kAhead) buckets.Insert(hash, i - kAhead);
    if (i >= end) continue;
    if (i + 2 * kAhead < end) PrefetchLine(&records[i + 2 * kAhead]);
    hash = HashKey(records[i].key);
    PrefetchLine(&buckets.HomeOf(hash));
  }
}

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
  if (rows <= capacity()) return true;
  if (rows > CapacityOf(next_.count()) && !StartSuccessor(BucketsFor(rows))) return false;
  BuildSuccessor(std::max(kLeastWork, (rows - capacity()) * kWorkPerExtraRow), arena);
  return true;
}

void Index::Shrink(size_t rows, const Arena& arena) {
  if (rows < capacity() / 2) {
    if (StartSuccessor(BucketsFor(rows + rows / 8))) BuildSuccessor(SIZE_MAX, arena);
  } else if (next_.count() != 0) {
    // Under eviction a shard stops growing, and would otherwise keep both indexes for good.
    BuildSuccessor(kLeastWork, arena);
  }
}

void Index::Remove(uint32_t number, const Arena& arena) {
  const uint32_t last = arena.size() - 1;
  const uint32_t hash = HashKey(arena[number].key);
  buckets_.Erase(hash, number);
  if (number < indexed_) next_.Erase(hash, number);
  if (number != last) {
    const uint32_t moved_hash = HashKey(arena[last].key);
    buckets_.Renumber(moved_hash, last, number);
    if (last < indexed_) next_.Erase(moved_hash, last);
    if (number < indexed_) next_.Insert(moved_hash, number);
  }
  indexed_ = std::min(indexed_, last);
}

bool Index::StartSuccessor(size_t bucket_count) {
  if (!next_pages_.Resize(bucket_count * sizeof(Bucket))) return false;
  next_ = Buckets(next_pages_, bucket_count);
  cleared_ = indexed_ = 0;
  return true;
}

void Index::BuildSuccessor(size_t work, const Arena& arena) {
  size_t left = work;
  while (left > 0 && cleared_ < next_.count()) {
    const size_t first = cleared_ % Buckets::kPerBlock;
    const size_t count =
        std::min<size_t>({left, next_.count() - cleared_, Buckets::kPerBlock - first});
    std::memset(next_pages_[cleared_ / Buckets::kPerBlock] + first * sizeof(Bucket), 0,
                count * sizeof(Bucket));
    cleared_ += count;
    left -= count;
  }
  const uint32_t end = indexed_ + std::min<size_t>(left, arena.size() - indexed_);
  InsertRecords(next_, arena.view(), std::exchange(indexed_, end), end);
  if (cleared_ < next_.count() || indexed_ < arena.size()) {
    extra_capacity_ += work / kWorkPerExtraRow;
    return;
  }
  pages_.Swap(next_pages_);
  next_pages_.Resize(0);
  buckets_ = std::exchange(next_, {});
  extra_capacity_ = cleared_ = indexed_ = 0;
}

}  // namespace sparsekv
