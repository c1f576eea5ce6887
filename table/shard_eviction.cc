// A shard's part in moving rows to disk and back.
#include "table/eviction.h"
#include "table/shard.h"

namespace sparsekv {
namespace {

// Heat halves once in this many laps of the hand, so that rows that are no longer busy can be
// evicted.
constexpr uint32_t kLapsPerHalving = 64;
constexpr uint32_t kHeadersAhead = 32;
constexpr size_t kMostSamples = 4096;

}  // namespace

void Shard::SampleHeat(double window, HeatHistogram& histogram) const {
  for (const RecordSet& records : record_sets_) {
    const size_t size = records.size();
    const size_t count = ShareOf(size, window);
    const size_t stride = count / kMostSamples + 1;
    for (size_t step = 0; step < count; step += stride) {
      const Row& row = records[(records.hand + step) % size];
      if (row.pins == 0) histogram[row.heat] += stride * records.record_bytes();
    }
  }
}

size_t Shard::Evict(RecordSetId id, size_t count, EvictionTest test, std::vector<Key>& dirty) {
  RecordSet& records = record_sets_[id];
  size_t taken = 0;
  for (; count > 0 && records.size() > 0; --count, ++records.hand) {
    if (records.hand >= records.size()) {
      records.hand = 0;
      ++records.laps;
    }
    if (records.hand + kHeadersAhead < records.size())
      PrefetchBytes(&records[records.hand + kHeadersAhead], sizeof(Row));
    Row& row = records[records.hand];
    if (row.pins != 0 || !test(row) || (row.flags & Row::kWriting) != 0) {
      if (records.laps % kLapsPerHalving == kLapsPerHalving - 1) row.heat /= 2;
      continue;
    }
    ++taken;
    if (row.dirty()) {
      dirty.push_back(Key{row.key});
      row.flags |= Row::kWriting;
    } else {
      // Remove moves the last record, usually the newest, into this place. The hand then passes it,
      // so it has a whole lap in which to be used again.
      Remove(id, records.hand);
    }
  }
  Trim();
  return taken;
}

void Shard::FinishWriteBack(Entries entries, bool written) {
  for (const RecordSetId id : kRecordSets) {
    if (record_sets_[id].size() == 0) continue;
    auto finish = [&](size_t, uint32_t number, Row* row) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
      if (row == nullptr || (row->flags & Row::kWriting) == 0) return;
      row->flags &= ~Row::kWriting;
      if (!written) return;
      record_sets_[id].HandOverIfCaptured(number);
      row->flags &= ~Row::kDirty;
      if (row->pins == 0) Remove(id, number);
    };
    record_sets_[id].Visit(entries, sizeof(Row), finish);
  }
  Trim();
}

void Shard::MarkDirty(Entries entries) {
  for (const RecordSet& records : record_sets_) {
    records.Visit(entries, sizeof(Row), [](size_t, uint32_t, Row* row) {
      if (row != nullptr && row->present()) row->flags |= Row::kDirty;
    });
  }
}

void Shard::ForgetAbsentKeys() {
  // The narrow set comes first, since a write may still move an absent key to the wide one.
  for (const RecordSetId id : {kNarrow, kWide}) {
    const auto forget = [&](uint32_t number, Row& row) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
      if (row.present()) return true;
      row.flags &= ~Row::kDirty;
      if (row.pins == 0) Remove(id, number);
      return true;
    };
    Walk(id, forget).IgnoreError();
  }
  const WriterLock lock(mutex);
  Trim();
}

}  // namespace sparsekv
