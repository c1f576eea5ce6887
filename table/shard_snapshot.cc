// A shard's part in snapshots and scans.
#include <algorithm>

#include "table/shard.h"

namespace sparsekv {

ShardCut Shard::Cut(uint32_t since, std::atomic<size_t>& backlog_bytes, std::vector<Key>* erased) {
  const ShardCut cut{epoch_++, rows_, since >= erasures_known_since_};
  capture_ = Capture{since, 0, Records(arena_.record_bytes()), &backlog_bytes};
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
  const uint32_t forgotten = erasures_[erasures_.size() / 2].epoch;
  const size_t dropped =
      std::erase_if(erasures_, [&](const Erasure& erasure) { return erasure.epoch <= forgotten; });
  erasures_.shrink_to_fit();
  pool_.CountErasureBytes(-static_cast<int64_t>(dropped * sizeof(Erasure)));
  erasures_known_since_ = forgotten + 1;
}

// The caller then changes the row's epoch, cleans it or moves it below the cursor, so that no row
// is captured twice.
void Shard::HandOverIfCaptured(uint32_t number) {
  if (!capture_ || number < capture_->cursor || !Captured(*capture_, arena_[number])) return;
  capture_->handed_over.Append(&arena_[number]);
  capture_->backlog_bytes->fetch_add(arena_.record_bytes(), std::memory_order_relaxed);
}

bool Shard::Walk(size_t count, Records& out) {
  if (!capture_) return false;
  uint32_t& cursor = capture_->cursor;
  for (; count > 0 && cursor < arena_.size(); --count, ++cursor) {
    if (Captured(*capture_, arena_[cursor])) out.Append(&arena_[cursor]);
  }
  return cursor < arena_.size();
}

void Shard::TakeHandedOver(size_t max_count, size_t kept_bytes, Records& out) {
  if (!capture_) return;
  Records& rows = capture_->handed_over;
  const size_t count = std::min(max_count, rows.size());
  if (count == 0) return;
  out.Append(&rows[rows.size() - count], count);
  rows.Resize(rows.size() - count);
  if (rows.empty() && rows.capacity_bytes() > kept_bytes) rows = Records(rows.record_bytes());
  *capture_->backlog_bytes -= count * rows.record_bytes();
}

void Shard::EndCapture() {
  if (capture_) *capture_->backlog_bytes -= handed_over_bytes();
  capture_.reset();
}

void Shard::CopyLowestHashes(uint64_t first_hash, size_t limit, Records& out) const {
  std::vector<std::pair<uint64_t, uint32_t>> lowest;
  uint64_t last_hash = UINT64_MAX;
  const auto keep_lowest = [&] {
    if (lowest.size() <= limit) return;
    const auto last = lowest.begin() + static_cast<ptrdiff_t>(limit) - 1;
    std::nth_element(lowest.begin(), last, lowest.end());
    last_hash = last->first;
    lowest.resize(limit);
  };
  for (uint32_t number = 0; number < arena_.size(); ++number) {
    const Row& row = arena_[number];
    const uint64_t hash = HashKey(row.key);
    if (hash < first_hash || hash > last_hash || row.loading()) continue;
    lowest.emplace_back(hash, number);
    if (lowest.size() == 2 * limit) keep_lowest();
  }
  keep_lowest();
  std::sort(lowest.begin(), lowest.end());
  out.Reserve(out.size() + lowest.size());
  for (const auto& [hash, number] : lowest) out.Append(&arena_[number]);
}

}  // namespace sparsekv
