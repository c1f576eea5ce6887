// A shard's part in eviction.
#include "table/shard.h"

namespace sparsekv {
namespace {

// Heat halves once in this many laps of the hand, so that rows which were once busy can leave.
constexpr uint32_t kLapsPerHalving = 64;
constexpr uint32_t kHeadersAhead = 16;

}  // namespace

void Shard::SampleHeat(size_t window, HeatHistogram& histogram) const {
  const size_t size = arena_.size();
  for (size_t i = 0, at = hand_; i < std::min(window, size); ++i, ++at) {
    if (at >= size) at = 0;
    if (at + kHeadersAhead < size) PrefetchBytes(&arena_[at + kHeadersAhead], sizeof(Row));
    if (arena_[at].pins == 0) histogram[arena_[at].heat] += arena_.record_bytes();
  }
}

size_t Shard::Evict(size_t window, uint8_t heat, size_t quota, Records& dirty) {
  size_t taken = 0;
  for (; window > 0 && taken < quota && arena_.size() > 0; --window, ++hand_) {
    if (hand_ >= arena_.size()) {
      hand_ = 0;
      ++laps_;
    }
    Row& row = arena_[hand_];
    if (row.pins != 0 || row.heat > heat || (row.flags & Row::kWriting) != 0) {
      if (laps_ % kLapsPerHalving == kLapsPerHalving - 1) row.heat /= 2;
      continue;
    }
    ++taken;
    if (row.dirty()) {
      dirty.Append(&row);
      row.flags |= Row::kWriting;
    } else {
      // The newest row lands just behind the hand, and so has a whole lap to be used again.
      Remove(hand_);
    }
  }
  return taken;
}

void Shard::FinishWriteBack(Entries entries, bool written) {
  Visit(entries, sizeof(Row), [&](size_t, uint32_t number, Row* row) {
    if ((row->flags & Row::kWriting) == 0) return;
    row->flags &= ~Row::kWriting;
    if (!written) return;
    HandOverIfCaptured(number);
    row->flags &= ~Row::kDirty;
    if (row->pins == 0) Remove(number);
  });
  Trim();
}

}  // namespace sparsekv
