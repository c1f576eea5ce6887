#include "table/snapshot.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <future>

#include "base/logging.h"
#include "base/sizes.h"
#include "base/threads.h"

namespace sparsekv {
namespace {

// What one hold of a shard's lock walks.
constexpr size_t kWalkBytes = 64 * kKiB;
// The most that one call of a sink gets from the disk.
constexpr size_t kMaxDiskChunkBytes = 16 * kMiB;

// A sink is slow if it keeps a chunk waiting for longer than this, plus its time at 100 MB/s.
constexpr std::chrono::milliseconds kSinkPatience{20};
constexpr size_t kSinkBytesPerMillisecond = 100'000;
// How long a recovery point or another save waits before this one hurries to get out of its way.
constexpr std::chrono::seconds kSuccessorPatience{2};

// Writes are only slowed, so behind a stalled sink the backlog would in the end fill the machine.
size_t UnbearableBacklogBytes(size_t budget_bytes) {
  return std::max(budget_bytes / 4, 256 * kMiB);
}

}  // namespace

Status CheckRowCount(KeyCount found, KeyCount expected) {
  if (found.rows != expected.rows)
    return DataLoss("found {} of its {} rows", found.rows, expected.rows);
  if (found.waiting != expected.waiting)
    return DataLoss("found {} of its {} waiting keys", found.waiting, expected.waiting);
  return OkStatus();
}

std::unique_ptr<Snapshot> Snapshot::Begin(Tiers& tiers, Use use,
                                          std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  MutexLock lock(tiers.mutex_);
  if (tiers.has_snapshot_ && !tiers.snapshot_wanted_since_)
    tiers.snapshot_wanted_since_ = Clock::now();
  if (!tiers.changed_.wait_until(lock, deadline, [&] { return !tiers.has_snapshot_; }))
    return nullptr;
  tiers.has_snapshot_ = tiers.eviction_held_ = true;
  const bool still = tiers.changed_.wait_until(lock, deadline, [&] { return !tiers.evicting_; });
  lock.unlock();
  auto snapshot = std::make_unique<Snapshot>(tiers, use);
  return still ? std::move(snapshot) : nullptr;
}

Snapshot::~Snapshot() {
  LeaveMemory();
  tiers_.pool().Refund(charged_bytes_);
}

void Snapshot::Add(std::shared_ptr<Table> table, uint32_t since) {
  const uint64_t turn = table->TakeTurn();
  members_.push_back({.table = std::move(table), .since = since, .turn = turn});
}

void Snapshot::Cut() {
  for (Member& member : members_) {
    member.spilled = member.table->spilled();
    // To count the rows on disk, an increment must know all those that memory has a newer one of.
    const uint32_t capture_since = member.spilled ? 0 : member.since;
    for (const auto& shard : member.table->shards()) {
      shard->turnstile.Enter(member.turn);
      {
        const std::lock_guard lock(shard->mutex);
        const ShardCut cut = shard->Cut(member.since, capture_since, tiers_.backlog_bytes_,
                                        use_ == Use::kSave ? &member.erased : nullptr);
        member.epoch = cut.epoch;
        member.keys += cut.keys;
        member.knows_erasures &= cut.knows_erasures;
      }
      shard->turnstile.Leave();
    }
  }
  if (use_ == Use::kSave && tiers_.disk() != nullptr) view_ = tiers_.disk()->FixView();
}

Status Snapshot::ReadDirtyRows(Sink sink) {
  ResumeEviction();
  std::future<Status> collected = std::async(std::launch::async, [this] {
    const absl::Cleanup at_end = [this] {
      LeaveMemory();
      queue_.EndCollecting();
    };
    return CollectDirtyRows();
  });
  // It runs before the future's destructor, which waits for the collector.
  const absl::Cleanup stop_collector = [this] { queue_.GiveUp(); };
  for (Chunk chunk;;) {
    ASSIGN_OR_RETURN(const bool more, queue_.Take(chunk));
    if (!more) return collected.get();
    RETURN_IF_ERROR(sink(chunk.member, chunk.rows));
  }
}

Status Snapshot::CollectDirtyRows() {
  Chunk chunk;
  for (size_t member = 0; member < members_.size(); ++member) {
    for (const RecordSetId records : kRecordSets)
      RETURN_IF_ERROR(CollectRecordSet(member, records, chunk));
  }
  return OkStatus();
}

void Snapshot::StartChunk(size_t member, RecordSetId records, Chunk& chunk) const {
  chunk.member = member;
  chunk.rows.Reset(members_[member].table->record_bytes(records));
  chunk.rows.Reserve(RoomIn(chunk));
}

size_t Snapshot::RoomIn(const Chunk& chunk) const {
  return std::max<size_t>(tiers_.snapshot_chunk_bytes() / chunk.rows.record_bytes(), 1) -
         chunk.rows.size();
}

Status Snapshot::CollectRecordSet(size_t member, RecordSetId records, Chunk& chunk) {
  StartChunk(member, records, chunk);
  const size_t rows_per_hold = kWalkBytes / chunk.rows.record_bytes() + 1;
  for (const auto& shard : members_[member].table->shards()) {
    for (bool more = true; more;) {
      shard->mutex.GiveWay();
      {
        const std::lock_guard lock(shard->mutex);
        more = shard->records(records).Walk(std::min(RoomIn(chunk), rows_per_hold), chunk.rows);
      }
      if (RoomIn(chunk) == 0) RETURN_IF_ERROR(Emit(chunk));
      RETURN_IF_ERROR(RelieveBacklog());
    }
    // A part of a save is best read by few servers, so let a large one end with its shard.
    if (chunk.rows.bytes() > tiers_.snapshot_chunk_bytes() / 4) RETURN_IF_ERROR(Emit(chunk));
  }
  RETURN_IF_ERROR(CollectHandedOver(records, chunk));
  return Emit(chunk);
}

// Empties the lane that holds most, while the backlog is large enough to fill a chunk.
Status Snapshot::RelieveBacklog() {
  while (tiers_.backlog_bytes_ > tiers_.snapshot_chunk_bytes() / 2) {
    std::tuple<size_t, size_t, RecordSetId> largest;
    for (size_t member = 0; member < members_.size(); ++member) {
      for (const RecordSetId records : kRecordSets) {
        size_t bytes = 0;
        for (const auto& shard : members_[member].table->shards()) {
          const std::lock_guard lock(shard->mutex);
          bytes += shard->records(records).handed_over_bytes();
        }
        largest = std::max(largest, {bytes, member, records});
      }
    }
    const auto [bytes, member, records] = largest;
    StartChunk(member, records, backlog_);
    RETURN_IF_ERROR(CollectHandedOver(records, backlog_));
    RETURN_IF_ERROR(Emit(backlog_));
  }
  return OkStatus();
}

Status Snapshot::CollectHandedOver(RecordSetId records, Chunk& chunk) {
  const auto shards = members_[chunk.member].table->shards();
  const size_t kept_bytes = 2 * tiers_.snapshot_chunk_bytes() / members_.size() / shards.size();
  for (const auto& shard : shards) {
    for (;;) {
      {
        const std::lock_guard lock(shard->mutex);
        shard->records(records).TakeHandedOver(RoomIn(chunk), kept_bytes, chunk.rows);
      }
      if (RoomIn(chunk) != 0) break;
      tiers_.NotifyAll();
      RETURN_IF_ERROR(Emit(chunk));
    }
  }
  tiers_.NotifyAll();
  return OkStatus();
}

Status Snapshot::Emit(Chunk& chunk) {
  const size_t member = chunk.member;
  const size_t record_bytes = chunk.rows.record_bytes();
  Sift(chunk);
  if (!chunk.rows.empty()) RETURN_IF_ERROR(PassToSink(chunk));
  chunk.member = member;
  chunk.rows.Reset(record_bytes);
  chunk.rows.Reserve(RoomIn(chunk));
  return OkStatus();
}

// Counts the rows, notes their keys, and leaves those that the sink should get.
void Snapshot::Sift(Chunk& chunk) {
  Member& source = members_[chunk.member];
  Records& rows = chunk.rows;
  const size_t keys_before = source.masked.capacity() + source.tombstones.capacity();
  size_t kept = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const Row& row = rows[i];
    source.seen.Add(row.row_kind(), 1);
    if (source.spilled && use_ == Use::kSave) source.masked.push_back(Key{row.key});
    if (!row.present() && use_ == Use::kRecoveryPoint) source.tombstones.push_back(Key{row.key});
    if (row.present() && row.epoch >= source.since && kept++ != i)
      std::memcpy(&rows[kept - 1], &row, rows.record_bytes());
  }
  rows.Resize(kept);
  Charge((source.masked.capacity() + source.tombstones.capacity() - keys_before) * sizeof(Key));
}

void Snapshot::Charge(size_t bytes) {
  charged_bytes_ += bytes;
  tiers_.pool().Charge(bytes);
  tiers_.NoteGrowth();
}

Status Snapshot::PassToSink(Chunk& chunk) {
  for (const Clock::time_point start = Clock::now();;) {
    // Once is enough: all the remaining rows then go to files, and memory is soon free of us.
    using_files_ = using_files_ || HoldsOthersUp(Clock::now() - start, chunk.rows.bytes());
    if (using_files_ && may_use_files_) {
      const Status left = queue_.LeaveInFile(chunk);
      if (left.ok() || absl::IsAborted(left)) return left;
      LogIfError(left, "a slow save will slow writes down, since its rows cannot wait on disk");
      may_use_files_ = false;
    }
    ASSIGN_OR_RETURN(const bool taken, queue_.Offer(chunk, kSinkPatience));
    RETURN_IF_ERROR(CheckBacklog());
    if (taken) return OkStatus();
  }
}

bool Snapshot::HoldsOthersUp(Clock::duration waited, size_t chunk_bytes) const {
  const std::chrono::milliseconds fair_time(chunk_bytes / kSinkBytesPerMillisecond);
  if (tiers_.SnapshotLags() && waited > kSinkPatience + fair_time) return true;
  const MutexLock lock(tiers_.mutex_);
  const auto& wanted_since = tiers_.snapshot_wanted_since_;
  return wanted_since && Clock::now() > *wanted_since + kSuccessorPatience;
}

Status Snapshot::CheckBacklog() {
  const size_t limit = UnbearableBacklogBytes(tiers_.budget_bytes());
  if (tiers_.backlog_bytes_ <= limit) backlog_bearable_at_ = Clock::now();
  if (Clock::now() < backlog_bearable_at_ + kLongestWait) return OkStatus();
  return ResourceExhausted(
      "its disk is so slow that over {} of rows have waited for it in memory for {} s; use a "
      "faster "
      "disk, or give the store a directory with room for them",
      FormatSize(limit), kLongestWait.count());
}

Status Snapshot::ReadCleanRows(Sink sink) {
  for (size_t member = 0; member < members_.size(); ++member) {
    if (members_[member].spilled) RETURN_IF_ERROR(ReadDisk(member, sink));
  }
  return OkStatus();
}

Status Snapshot::ReadDisk(size_t member, Sink sink) {
  Member& source = members_[member];
  // In the disk's order, so that one pass over both finds the matches.
  std::vector<uint64_t>& masked = source.masked;
  std::transform(masked.begin(), masked.end(), masked.begin(), HashKey);
  std::sort(masked.begin(), masked.end());
  size_t next = 0;

  // The next snapshot may by now have the share of the budget that is set aside for buffers.
  const size_t chunk_bytes = std::min(4 * tiers_.snapshot_chunk_bytes(), kMaxDiskChunkBytes);
  const size_t buffer_bytes =
      chunk_bytes * (source.table->on_disk().sizes.has_short_rows() ? 2 : 1);
  tiers_.pool().Charge(buffer_bytes);
  tiers_.NoteGrowth();
  const absl::Cleanup refund = [&] { tiers_.pool().Refund(buffer_bytes); };

  std::array chunks{Records(source.table->record_bytes(kWide)),
                    Records(source.table->record_bytes(kNarrow))};
  Status sunk;
  RETURN_IF_ERROR(tiers_.disk()->Scan(source.table->on_disk(), 0, view_, [&](const Row& row) {
    const uint64_t hash = HashKey(row.key);
    while (next < masked.size() && masked[next] < hash) ++next;
    if (next < masked.size() && masked[next] == hash) return true;
    source.seen.Add(row.row_kind(), 1);
    if (row.epoch < source.since) return true;
    Records& rows = chunks[row.full() ? kWide : kNarrow];
    if (rows.empty()) rows.Reserve(chunk_bytes / rows.record_bytes());
    rows.Append(&row);
    if (rows.bytes() + rows.record_bytes() <= chunk_bytes) return true;
    sunk = sink(member, rows);
    rows.Resize(0);
    return sunk.ok();
  }));
  RETURN_IF_ERROR(sunk);
  for (const Records& rows : chunks) {
    if (!rows.empty()) RETURN_IF_ERROR(sink(member, rows));
  }
  return OkStatus();
}

Status Snapshot::CheckCount(size_t member) const {
  const Member& source = members_[member];
  // A recovery point leaves the disk unread, and an increment passes over old rows in memory.
  const bool met_all = source.spilled ? use_ == Use::kSave : source.since == 0;
  return met_all ? CheckRowCount(source.seen, source.keys) : OkStatus();
}

void Snapshot::ResumeEviction() {
  const MutexLock lock(tiers_.mutex_);
  tiers_.eviction_held_ = false;
  tiers_.changed_.notify_all();
}

void Snapshot::LeaveMemory() {
  if (!std::exchange(in_memory_, false)) return;
  backlog_ = {};
  for (const Member& member : members_) {
    for (const auto& shard : member.table->shards()) {
      const std::lock_guard lock(shard->mutex);
      for (const RecordSetId records : kRecordSets) shard->records(records).EndCapture();
    }
  }
  const MutexLock lock(tiers_.mutex_);
  tiers_.has_snapshot_ = tiers_.eviction_held_ = false;
  tiers_.snapshot_wanted_since_.reset();
  tiers_.changed_.notify_all();
}

}  // namespace sparsekv
