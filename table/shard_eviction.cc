// A shard's part in eviction.
#include "table/eviction.h"
#include "table/shard.h"

namespace sparsekv {
namespace {

// Heat halves once in this many laps of the hand, so that rows which were once busy can leave.
constexpr uint32_t kLapsPerHalving = 64;
constexpr uint32_t kHeadersAhead = 32;

}  // namespace

void Shard::SampleHeat(double window, HeatHistogram& histogram) const {
  for (const Lane& lane : lanes_) {
    const size_t size = lane.size();
    for (size_t left = ShareOf(size, window), at = lane.hand; left > 0; --left, ++at) {
      if (at >= size) at = 0;
      if (at + kHeadersAhead < size) PrefetchBytes(&lane[at + kHeadersAhead], sizeof(Row));
      if (lane[at].pins == 0) histogram[lane[at].heat] += lane.record_bytes();
    }
  }
}

size_t Shard::Evict(LaneId id, double window, uint8_t heat, double quota, Records& dirty) {
  Lane& lane = lanes_[id];
  const size_t most = ShareOf(lane.size(), quota);
  size_t taken = 0;
  for (size_t left = ShareOf(lane.size(), window); left > 0 && taken < most && lane.size() > 0;
       --left, ++lane.hand) {
    if (lane.hand >= lane.size()) {
      lane.hand = 0;
      ++lane.laps;
    }
    Row& row = lane[lane.hand];
    if (row.pins != 0 || row.heat > heat || (row.flags & Row::kWriting) != 0) {
      if (lane.laps % kLapsPerHalving == kLapsPerHalving - 1) row.heat /= 2;
      continue;
    }
    ++taken;
    if (row.dirty()) {
      dirty.Append(&row);
      row.flags |= Row::kWriting;
    } else {
      // The newest row lands just behind the hand, and so has a whole lap to be used again.
      Remove(id, lane.hand);
    }
  }
  return taken;
}

void Shard::FinishWriteBack(Entries entries, bool written) {
  for (const LaneId id : kLanes) {
    if (lanes_[id].size() == 0) continue;
    lanes_[id].Visit(entries, sizeof(Row), [&](size_t, uint32_t number, Row* row) {
      if (row == nullptr || (row->flags & Row::kWriting) == 0) return;
      row->flags &= ~Row::kWriting;
      if (!written) return;
      lanes_[id].HandOverIfCaptured(number);
      row->flags &= ~Row::kDirty;
      if (row->pins == 0) Remove(id, number);
    });
  }
  Trim();
}

}  // namespace sparsekv
