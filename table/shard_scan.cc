// A shard's part in scans and searches.
#include "table/shard.h"

namespace sparsekv {
namespace {

constexpr size_t kRecordsPerHold = 1024;
constexpr size_t kHeadersAhead = 16;

}  // namespace

// It walks backwards. A removal moves only the last record, into a hole, so no unvisited record can
// move behind the walk.
Status Shard::Walk(RecordSetId id, absl::FunctionRef<bool(uint32_t, Row&)> visit,
                   absl::FunctionRef<Status()> unlocked) {
  for (size_t next = SIZE_MAX; next != 0;) {
    mutex.GiveWay();
    {
      const WriterLock lock(mutex);
      const RecordSet& records = record_sets_[id];
      next = std::min<size_t>(next, records.size());
      for (size_t left = kRecordsPerHold; left > 0 && next > 0; --left) {
        if (--next >= kHeadersAhead) PrefetchLine(&records[next - kHeadersAhead]);
        if (!visit(next, records[next])) break;
      }
    }
    RETURN_IF_ERROR(unlocked());
  }
  return OkStatus();
}

void Shard::ListKeys(absl::FunctionRef<void(Key)> visit, absl::FunctionRef<void()> unlocked) {
  {
    const WriterLock lock(mutex);
    listing_ = true;
  }
  const auto visit_record = [&](uint32_t, const Row& row) {
    visit(Key{row.key});
    return true;
  };
  const auto visit_moved = [&] {
    {
      const WriterLock lock(mutex);
      for (const Key key : std::exchange(moved_, {})) visit(key);
    }
    unlocked();
    return OkStatus();
  };
  for (const RecordSetId id : kRecordSets) Walk(id, visit_record, visit_moved).IgnoreError();
  const WriterLock lock(mutex);
  listing_ = false;
  moved_.clear();
}

void Shard::CopyRecords(Entries entries, Records& rows) const {
  for (const RecordSet& records : record_sets_) {
    if (records.size() == 0) continue;
    records.Visit(entries, records.record_bytes(), [&](size_t i, uint32_t, const Row* row) {
      if (row != nullptr && !row->loading())
        CopyRecord(rows[entries[i].position], rows.record_bytes(), row, records.record_bytes());
    });
  }
}

}  // namespace sparsekv
