#include "table/record_set.h"

namespace sparsekv {
namespace {

// The index takes a key's tag from the low bits of a 32-bit hash, and its bucket from the high
// bits. With more records, the two would share so many bits that tags no longer told keys apart.
constexpr size_t kMaxRecords = size_t{1} << 30;

}  // namespace

uint32_t RecordSet::Find(const Entry& entry) const {
  if (size() == 0) return kNoRow;
  return index_.buckets().Find(entry.hash,
                               [&](uint32_t number) { return arena_[number].key == entry.key; });
}

bool RecordSet::Grow(size_t records) {
  return records <= kMaxRecords && arena_.Grow(records) && index_.Grow(records, arena_);
}

void RecordSet::Shrink(size_t records) {
  arena_.Shrink(records);
  index_.Shrink(records, arena_);
}

void RecordSet::Remove(uint32_t number) {
  index_.Remove(number, arena_);
  const uint32_t last = arena_.size() - 1;
  if (number != last) {
    if (capture_ && number < capture_->cursor) HandOverIfCaptured(last);
    std::memcpy(&arena_[number], &arena_[last], arena_.record_bytes());
  }
  arena_.RemoveLast();
}

void RecordSet::StartCapture(uint32_t since, uint32_t until, std::atomic<size_t>& backlog_bytes) {
  capture_ = Capture{since, until, 0, Records(record_bytes()), &backlog_bytes};
}

void RecordSet::HandOverIfCaptured(uint32_t number) {
  if (!Captures(arena_[number]) || number < capture_->cursor) return;
  capture_->handed_over.Append(&arena_[number]);
  capture_->backlog_bytes->fetch_add(record_bytes(), std::memory_order_relaxed);
}

bool RecordSet::Walk(size_t count, Records& out) {
  if (!capture_) return false;
  uint32_t& cursor = capture_->cursor;
  for (; count > 0 && cursor < size(); --count, ++cursor) {
    if (Captures(arena_[cursor])) out.Append(&arena_[cursor]);
  }
  return cursor < size();
}

void RecordSet::TakeHandedOver(size_t max_count, size_t kept_bytes, Records& out) {
  if (!capture_) return;
  Records& rows = capture_->handed_over;
  const size_t count = std::min(max_count, rows.size());
  if (count == 0) return;
  out.Append(&rows[rows.size() - count], count);
  rows.Resize(rows.size() - count);
  if (rows.empty() && rows.capacity_bytes() > kept_bytes) rows = Records(rows.record_bytes());
  *capture_->backlog_bytes -= count * rows.record_bytes();
}

void RecordSet::EndCapture() {
  if (capture_) *capture_->backlog_bytes -= handed_over_bytes();
  capture_.reset();
}

}  // namespace sparsekv
