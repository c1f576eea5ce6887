// A shard's part in snapshots.
#include <algorithm>

#include "table/shard.h"

namespace sparsekv {

ShardCut Shard::Cut(uint32_t since, std::atomic<size_t>& backlog_bytes, std::vector<Key>* erased) {
  const ShardCut cut{epoch_++, keys_, since >= erasures_known_since_};
  for (RecordSet& records : record_sets_) records.StartCapture(since, epoch_, backlog_bytes);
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

}  // namespace sparsekv
