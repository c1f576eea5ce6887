// A shard's part in snapshots and scans.
#include <algorithm>

#include "table/shard.h"

namespace sparsekv {

ShardCut Shard::Cut(uint32_t since, uint32_t capture_since, std::atomic<size_t>& backlog_bytes,
                    std::vector<Key>* erased) {
  const ShardCut cut{epoch_++, keys_, since >= erasures_known_since_};
  for (RecordSet& records : record_sets_)
    records.StartCapture(capture_since, epoch_, backlog_bytes);
  if (erased == nullptr) return cut;
  for (const Erasure& erasure : erasures_) {
    if (cut.knows_erasures && erasure.epoch >= since) erased->push_back(erasure.key);
  }
  erasures_known_since_ = std::min(erasures_known_since_, epoch_);
  return cut;
}

void Shard::NoteErasure(Key key) {
  if (epoch_ < erasures_known_since_) return;
  erasures_.push_back({key, epoch_});
  if (pool_.CountErasureBytes(sizeof(Erasure))) return;
  // The lists take too much memory, so forget at least the older half of this one.
  const uint32_t forgotten = erasures_[erasures_.size() / 2].epoch;
  const size_t dropped =
      std::erase_if(erasures_, [&](const Erasure& erasure) { return erasure.epoch <= forgotten; });
  erasures_.shrink_to_fit();
  pool_.CountErasureBytes(-static_cast<int64_t>(dropped * sizeof(Erasure)));
  erasures_known_since_ = forgotten + 1;
}

void Shard::CopyLowestHashes(uint64_t first_hash, size_t limit, Records& out) const {
  std::vector<std::tuple<uint64_t, RecordSetId, uint32_t>> lowest;
  uint64_t last_hash = UINT64_MAX;
  const auto keep_lowest = [&] {
    if (lowest.size() <= limit) return;
    const auto last = lowest.begin() + static_cast<ptrdiff_t>(limit) - 1;
    std::nth_element(lowest.begin(), last, lowest.end());
    last_hash = std::get<0>(*last);
    lowest.resize(limit);
  };
  for (const RecordSetId id : kRecordSets) {
    for (uint32_t number = 0; number < record_sets_[id].size(); ++number) {
      const Row& row = record_sets_[id][number];
      const uint64_t hash = HashKey(row.key);
      if (hash < first_hash || hash > last_hash || row.loading()) continue;
      lowest.emplace_back(hash, id, number);
      if (lowest.size() == 2 * limit) keep_lowest();
    }
  }
  keep_lowest();
  std::sort(lowest.begin(), lowest.end());
  size_t next = out.size();
  out.Resize(next + lowest.size());
  for (const auto& [hash, id, number] : lowest)
    CopyRecord(out[next++], out.record_bytes(), &record_sets_[id][number],
               record_sets_[id].record_bytes());
}

}  // namespace sparsekv
