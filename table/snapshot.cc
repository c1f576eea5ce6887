#include "table/snapshot.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <future>

#include "base/logging.h"
#include "base/sizes.h"
#include "base/threads.h"

namespace sparsekv {
namespace {

// How many bytes of records the collector walks each time that it takes a shard's lock.
constexpr size_t kWalkBytes = 64 * kKiB;
// The largest chunk of rows from disk that a sink gets in one call.
constexpr size_t kMaxDiskChunkBytes = 16 * kMiB;

// A sink counts as slow if a chunk waits for longer than this, plus the time to write the chunk at
// 100 MB/s.
constexpr std::chrono::milliseconds kSinkPatience{20};
constexpr size_t kSinkBytesPerMillisecond = 100'000;
// Once another snapshot has waited this long, a save puts its remaining dirty rows in files, so
// that the other can begin sooner.
constexpr std::chrono::seconds kSuccessorPatience{2};

// A backlog slows writes but never stops them, so behind a stalled sink it would grow until memory
// ran out. A snapshot fails if its backlog stays above this limit.
size_t MaxBacklogBytes(size_t budget_bytes) { return std::max(budget_bytes / 4, 256 * kMiB); }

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
  const auto no_snapshot = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(tiers.mutex_) {
    return !tiers.has_snapshot_;
  };
  if (!tiers.changed_.wait_until(lock, deadline, no_snapshot)) return nullptr;
  tiers.has_snapshot_ = true;
  ++tiers.snapshots_;
  return std::make_unique<Snapshot>(tiers, use);
}

bool Snapshot::PauseEviction(std::chrono::milliseconds patience) {
  MutexLock lock(tiers_.mutex_);
  tiers_.eviction_paused_ = true;
  return tiers_.changed_.wait_for(
      lock, patience,
      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(tiers_.mutex_) { return !tiers_.evicting_; });
}

Snapshot::~Snapshot() {
  EndCapture();
  tiers_.pool().Refund(charged_bytes_);
  const MutexLock lock(tiers_.mutex_);
  --tiers_.snapshots_;
}

void Snapshot::Add(std::shared_ptr<Table> table, uint32_t since) {
  const uint64_t turn = table->TakeTurn();
  sources_.push_back({.table = std::move(table), .since = since, .turn = turn});
}

void Snapshot::Cut() {
  for (Source& source : sources_) {
    source.spilled = source.table->spilled();
    for (const auto& shard : source.table->shards()) {
      shard->turnstile.Enter(source.turn);
      {
        const WriterLock lock(shard->mutex);
        const ShardCut cut = shard->Cut(source.since, tiers_.backlog_bytes_,
                                        use_ == Use::kSave ? &source.erased : nullptr);
        source.epoch = cut.epoch;
        source.keys += cut.keys;
        source.knows_erasures &= cut.knows_erasures;
      }
      shard->turnstile.Leave();
    }
  }
  if (use_ == Use::kSave && tiers_.disk() != nullptr) view_ = tiers_.disk()->TakeView();
}

Status Snapshot::ReadDirtyRows(Sink sink) {
  ResumeEviction();
  std::future<Status> collected = std::async(std::launch::async, [this] {
    const absl::Cleanup at_end = [this] {
      EndCapture();
      queue_.EndCollecting();
    };
    return CollectDirtyRows();
  });
  // Declared after the future, so that on an early return it stops the collector before the
  // future's destructor waits for it.
  const absl::Cleanup stop_collector = [this] { queue_.GiveUp(); };
  for (Chunk chunk;;) {
    ASSIGN_OR_RETURN(const bool more, queue_.Take(chunk));
    if (!more) return collected.get();
    RETURN_IF_ERROR(sink(chunk.source_index, chunk.rows));
  }
}

Status Snapshot::CollectDirtyRows() {
  Chunk chunk;
  for (size_t source_index = 0; source_index < sources_.size(); ++source_index) {
    for (const RecordSetId records : kRecordSets)
      RETURN_IF_ERROR(CollectRecordSet(source_index, records, chunk));
  }
  return OkStatus();
}

void Snapshot::StartChunk(size_t source_index, RecordSetId records, Chunk& chunk) const {
  chunk.source_index = source_index;
  chunk.rows.Reset(sources_[source_index].table->record_bytes(records));
  chunk.rows.Reserve(RoomIn(chunk));
}

size_t Snapshot::RoomIn(const Chunk& chunk) const {
  return std::max<size_t>(tiers_.snapshot_chunk_bytes() / chunk.rows.record_bytes(), 1) -
         chunk.rows.size();
}

Status Snapshot::CollectRecordSet(size_t source_index, RecordSetId records, Chunk& chunk) {
  StartChunk(source_index, records, chunk);
  const size_t rows_per_hold = kWalkBytes / chunk.rows.record_bytes() + 1;
  for (const auto& shard : sources_[source_index].table->shards()) {
    for (bool more = true; more;) {
      shard->mutex.GiveWay();
      {
        const WriterLock lock(shard->mutex);
        more = shard->records(records).Walk(std::min(RoomIn(chunk), rows_per_hold), chunk.rows);
      }
      if (RoomIn(chunk) == 0) RETURN_IF_ERROR(Emit(chunk));
      RETURN_IF_ERROR(RelieveBacklog());
    }
    // Chunks become a save's parts, and a part that covers few partitions is loaded by few servers.
    // So end the chunk at the shard's boundary, unless it is still small.
    if (chunk.rows.bytes() > tiers_.snapshot_chunk_bytes() / 4) RETURN_IF_ERROR(Emit(chunk));
  }
  RETURN_IF_ERROR(CollectHandedOver(records, chunk));
  return Emit(chunk);
}

// While the backlog exceeds half a chunk, collects the handed-over rows of the table and record set
// that has the most.
Status Snapshot::RelieveBacklog() {
  while (tiers_.backlog_bytes_ > tiers_.snapshot_chunk_bytes() / 2) {
    std::tuple<size_t, size_t, RecordSetId> largest;
    for (size_t source_index = 0; source_index < sources_.size(); ++source_index) {
      for (const RecordSetId records : kRecordSets) {
        size_t bytes = 0;
        for (const auto& shard : sources_[source_index].table->shards()) {
          const WriterLock lock(shard->mutex);
          bytes += shard->records(records).handed_over_bytes();
        }
        largest = std::max(largest, {bytes, source_index, records});
      }
    }
    const auto [bytes, source_index, records] = largest;
    StartChunk(source_index, records, backlog_chunk_);
    RETURN_IF_ERROR(CollectHandedOver(records, backlog_chunk_));
    RETURN_IF_ERROR(Emit(backlog_chunk_));
  }
  return OkStatus();
}

Status Snapshot::CollectHandedOver(RecordSetId records, Chunk& chunk) {
  const auto shards = sources_[chunk.source_index].table->shards();
  const size_t kept_bytes = 2 * tiers_.snapshot_chunk_bytes() / sources_.size() / shards.size();
  for (const auto& shard : shards) {
    for (;;) {
      {
        const WriterLock lock(shard->mutex);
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
  const size_t source_index = chunk.source_index;
  const size_t record_bytes = chunk.rows.record_bytes();
  FilterChunk(chunk);
  if (!chunk.rows.empty()) RETURN_IF_ERROR(PassToSink(chunk));
  chunk.source_index = source_index;
  chunk.rows.Reset(record_bytes);
  chunk.rows.Reserve(RoomIn(chunk));
  return OkStatus();
}

// Counts the rows, and notes masked keys and tombstones. Then drops the absent rows.
void Snapshot::FilterChunk(Chunk& chunk) {
  Source& source = sources_[chunk.source_index];
  Records& rows = chunk.rows;
  const size_t keys_before = source.masked.capacity() + source.tombstones.capacity();
  size_t kept = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const Row& row = rows[i];
    source.seen.Add(row.row_kind(), 1);
    if (source.spilled && use_ == Use::kSave) source.masked.push_back(Key{row.key});
    if (!row.present() && use_ == Use::kRecoveryPoint) source.tombstones.push_back(Key{row.key});
    if (row.present() && kept++ != i) std::memcpy(&rows[kept - 1], &row, rows.record_bytes());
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
    // After holding others up once, the snapshot puts all its remaining dirty rows in files. It
    // then finishes collecting at the speed of the local disk, however slow the sink is.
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
  const size_t limit = MaxBacklogBytes(tiers_.budget_bytes());
  if (tiers_.backlog_bytes_ <= limit) backlog_last_within_limit_ = Clock::now();
  if (Clock::now() < backlog_last_within_limit_ + kLongestWait) return OkStatus();
  return ResourceExhausted(
      "its disk is so slow that over {} of rows have waited for it in memory for {} s; use a "
      "faster disk, or give the store a directory with room for them",
      FormatSize(limit), kLongestWait.count());
}

Status Snapshot::ReadCleanRows(Sink sink) {
  for (size_t source_index = 0; source_index < sources_.size(); ++source_index) {
    if (sources_[source_index].spilled) RETURN_IF_ERROR(ReadDisk(source_index, sink));
  }
  return OkStatus();
}

Status Snapshot::ReadDisk(size_t source_index, Sink sink) {
  Source& source = sources_[source_index];
  // Turn the masked keys into sorted hashes, the disk's order, so that the scan can skip them in
  // one pass.
  std::vector<uint64_t>& masked = source.masked;
  std::transform(masked.begin(), masked.end(), masked.begin(), HashKey);
  std::sort(masked.begin(), masked.end());
  size_t next = 0;

  // The budget sets memory aside for one snapshot's buffers, but the next snapshot may have begun
  // and be using it. So these buffers are charged to the rows' pool.
  const size_t chunk_bytes = std::min(4 * tiers_.snapshot_chunk_bytes(), kMaxDiskChunkBytes);
  const size_t buffer_bytes =
      chunk_bytes * (source.table->on_disk().sizes.has_short_rows() ? 2 : 1);
  tiers_.pool().Charge(buffer_bytes);
  tiers_.NoteGrowth();
  const absl::Cleanup refund = [&] { tiers_.pool().Refund(buffer_bytes); };

  std::array chunks{Records(source.table->record_bytes(kWide)),
                    Records(source.table->record_bytes(kNarrow))};
  Status sink_status;
  const DiskTier::ScanOptions changed{.view = view_, .since = source.since};
  RETURN_IF_ERROR(tiers_.disk()->Scan(source.table->on_disk(), changed, [&](const Row& row) {
    const uint64_t hash = HashKey(row.key);
    while (next < masked.size() && masked[next] < hash) ++next;
    if (next < masked.size() && masked[next] == hash) return true;
    source.seen.Add(row.row_kind(), 1);
    Records& rows = chunks[row.full() ? kWide : kNarrow];
    if (rows.empty()) rows.Reserve(chunk_bytes / rows.record_bytes());
    rows.Append(&row);
    if (rows.bytes() + rows.record_bytes() <= chunk_bytes) return true;
    sink_status = sink(source_index, rows);
    rows.Resize(0);
    return sink_status.ok();
  }));
  RETURN_IF_ERROR(sink_status);
  for (const Records& rows : chunks) {
    if (!rows.empty()) RETURN_IF_ERROR(sink(source_index, rows));
  }
  return OkStatus();
}

Status Snapshot::CheckCount(size_t source_index) const {
  const Source& source = sources_[source_index];
  // An incremental save skips old rows, and a recovery point does not read the disk.
  const bool met_all = source.since == 0 && (!source.spilled || use_ == Use::kSave);
  return met_all ? CheckRowCount(source.seen, source.keys) : OkStatus();
}

void Snapshot::ResumeEviction() {
  const MutexLock lock(tiers_.mutex_);
  tiers_.eviction_paused_ = false;
  tiers_.changed_.notify_all();
}

void Snapshot::EndCapture() {
  if (!std::exchange(capturing_, false)) return;
  backlog_chunk_ = {};
  for (const Source& source : sources_) {
    for (const auto& shard : source.table->shards()) {
      const WriterLock lock(shard->mutex);
      for (const RecordSetId records : kRecordSets) shard->records(records).EndCapture();
    }
  }
  const MutexLock lock(tiers_.mutex_);
  tiers_.has_snapshot_ = tiers_.eviction_paused_ = false;
  tiers_.snapshot_wanted_since_.reset();
  tiers_.changed_.notify_all();
}

}  // namespace sparsekv
