#include "table/tiers.h"

#include <algorithm>
#include <bit>

#include "base/logging.h"
#include "table/eviction.h"
#include "table/table.h"

namespace sparsekv {
namespace {

// Eviction starts at this fraction of the limit. Writers use the remaining memory while eviction
// runs or is paused.
constexpr double kEvictionStart = 0.92;
// A table is put in memory whole only if that leaves rows below this fraction of the limit.
constexpr double kRoomyUsage = 0.9;
// A store evicts to make room for the others of its budget, but keeps the rest beyond this
// fraction.
constexpr double kMostUsageOfOthers = 0.75;
constexpr size_t kIndexBytesPerRecord = 9;
// How often to look for a table that could return to memory.
constexpr std::chrono::milliseconds kReturnInterval{500};
// A merge may fill the disk for a moment, which must not keep a store from opening.
constexpr uint64_t kRetriesInRecovery = 20;
// Even the smallest store's log may reach 128 MiB, and its replay on a full disk must fit.
constexpr size_t kLeastRecoveryBytes = 160 * kMiB;
constexpr size_t kMostPassBytes = 128 * kMiB;
constexpr size_t kMostBytesPerReturn = 4 * kMiB;
// For this long after a pass of eviction, the room that it made is likely to be needed again.
constexpr std::chrono::seconds kEvictionMemory{30};
// The pause after a pass of eviction that failed, and after one that found nothing to evict.
constexpr std::chrono::milliseconds kFailedPassPause{500};
constexpr std::chrono::milliseconds kIdlePassPause{1};

size_t DiskShare(size_t budget_bytes) { return budget_bytes / 6; }
// The rest of the disk's share is for the keys of the rows that are being written.
size_t DiskCacheBytes(size_t budget_bytes) { return DiskShare(budget_bytes) / 8 * 7; }

// The longest that a snapshot holds a write back. It is well below any client's timeout.
constexpr std::chrono::seconds kLongestSnapshotDelay{1};

size_t SnapshotChunkBytes(size_t budget_bytes) { return std::min(budget_bytes / 128, 16 * kMiB); }

// The memory set aside for a snapshot, in chunks. It has three buffers of one chunk each, and the
// writer of its parts needs up to one more. Its backlog counts double, since the arrays that hold
// it may be half empty.
constexpr size_t kBacklogChunks = 2;
constexpr size_t kSnapshotChunks = 3 + 1 + 2 * kBacklogChunks;

size_t RowShare(const TierOptions& options) {
  const size_t budget = options.memory_bytes;
  return budget - kSnapshotChunks * SnapshotChunkBytes(budget) -
         (options.directory.empty() ? 0 : DiskShare(budget));
}

// Few shards waste less in part-filled blocks, and give each lookup a longer run of keys. Many let
// more threads work at once.
uint32_t ShardCount(const TierOptions& options) {
  uint32_t shards = options.shards;
  if (shards == 0) {
    shards = options.memory_bytes < 128 * kMiB
                 ? 8
                 : std::clamp<size_t>(std::bit_floor(options.memory_bytes / kGiB), 16, 128);
  }
  return std::min(shards, options.range.size());
}

}  // namespace

StatusOr<std::unique_ptr<Tiers>> Tiers::Open(const TierOptions& options) {
  std::unique_ptr<Tiers> tiers(new Tiers(options));
  if (options.directory.empty()) return tiers;
  ASSIGN_OR_RETURN(tiers->disk_, DiskTier::Open(options.files, options.directory,
                                                DiskCacheBytes(options.memory_bytes), tiers->pool_,
                                                options.direct_reads, tiers->errors_));
  tiers->evictor_ = std::thread(&Tiers::MoveRowsUntilStopped, tiers.get());
  tiers->shared_budget_->Add(*tiers);
  return tiers;
}

Tiers::Tiers(const TierOptions& options)
    : files_(options.files),
      directory_(options.directory),
      budget_bytes_(options.memory_bytes),
      max_resident_rows_(options.max_resident_rows),
      routes_(options.range, ShardCount(options)),
      shared_budget_(options.shared_budget ? options.shared_budget
                                           : std::make_shared<SharedBudget>()),
      pool_(RowShare(options), /*strict=*/options.directory.empty()) {}

Tiers::~Tiers() {
  shared_budget_->Remove(*this);
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (evictor_.joinable()) evictor_.join();
}

std::shared_ptr<Table> Tiers::NewTable(RecordSizes sizes, std::optional<TableId> id,
                                       uint32_t epoch) {
  const MutexLock lock(tables_mutex_);
  auto table = std::make_shared<Table>(*this, id.value_or(next_id_), sizes, epoch);
  next_id_ = std::max(next_id_, table->id() + 1);
  std::erase_if(tables_, [](const std::weak_ptr<Table>& entry) { return entry.expired(); });
  tables_.push_back(table);
  return table;
}

void Tiers::SetRecovering(bool recovering) {
  recovering_ = recovering;
  if (disk_) disk_->SetReplaying(recovering);
}

void Tiers::SkipIdsBelow(TableId id) {
  const MutexLock lock(tables_mutex_);
  next_id_ = std::max(next_id_, id);
}

TableId Tiers::TakeTableId() {
  const MutexLock lock(tables_mutex_);
  return next_id_++;
}

std::vector<std::shared_ptr<Table>> Tiers::LiveTables() {
  std::vector<std::shared_ptr<Table>> live;
  const MutexLock lock(tables_mutex_);
  for (const std::weak_ptr<Table>& entry : tables_) {
    if (std::shared_ptr<Table> table = entry.lock()) live.push_back(std::move(table));
  }
  return live;
}

size_t Tiers::BytesOfOthers() const {
  size_t bytes = 0;
  shared_budget_->ForOthers(*this, [&](const Tiers& other) {
    bytes += other.pool_.used() + other.disk_->memory_bytes() +
             kSnapshotChunks * other.snapshot_chunk_bytes();
  });
  return bytes;
}

// A store that is within its own part still waits, until the others have made room.
bool Tiers::HasRoom() {
  return !disk_ || (!UsageExceeds(1) && pool_.used() + BytesOfOthers() <= pool_.limit());
}

bool Tiers::UsageExceeds(double share) {
  if (!disk_) return false;
  const size_t used =
      pool_.used() + std::min(BytesOfOthers(), ShareOf(pool_.limit(), kMostUsageOfOthers));
  if (static_cast<double>(used) > share * static_cast<double>(pool_.limit())) return true;
  return max_resident_rows_ != 0 &&
         static_cast<double>(ResidentRecords()) > share * static_cast<double>(max_resident_rows_);
}

size_t Tiers::ResidentRecords() {
  size_t records = 0;
  for (const auto& table : LiveTables()) records += table->stats().records;
  return records;
}

size_t Tiers::RecordsWithin(double share, size_t record_bytes) const {
  const size_t all = pool_.limit() / (record_bytes + kIndexBytesPerRecord);
  return ShareOf(max_resident_rows_ == 0 ? all : std::min(all, max_resident_rows_), share);
}

double Tiers::ShareOfMemory(RecordSizes sizes, double full, double others) const {
  return full / static_cast<double>(RecordsWithin(1, sizes.full_bytes)) +
         others / static_cast<double>(RecordsWithin(1, sizes.short_bytes));
}

bool Tiers::HasRoomFor(RecordSizes sizes, double full, double others) {
  return !UsageExceeds(kRoomyUsage - ShareOfMemory(sizes, full, others));
}

size_t Tiers::pass_bytes() const { return std::min(pool_.limit() / 8, kMostPassBytes); }

size_t Tiers::snapshot_chunk_bytes() const { return SnapshotChunkBytes(budget_bytes_); }

bool Tiers::SnapshotLags() const {
  return backlog_bytes_ > kBacklogChunks * snapshot_chunk_bytes();
}

void Tiers::DropIdleListings() {
  for (const auto& table : LiveTables()) table->DropIdleListings();
}

void Tiers::NotifyAll() {
  const MutexLock lock(mutex_);
  changed_.notify_all();
}

void Tiers::NoteGrowth() {
  if (UsageExceeds(kEvictionStart)) NotifyAll();
  // The other store may miss this, since its lock is not held. It then looks at its next interval.
  shared_budget_->ForOthers(*this, [this](Tiers& other) {
    if (pool_.used() + other.pool_.used() > ShareOf(pool_.limit(), kMostUsageOfOthers))
      other.changed_.notify_all();
  });
}

Status Tiers::WaitForRoom() {
  if (HasRoom() && !SnapshotLags()) return OkStatus();
  MutexLock lock(mutex_);
  changed_.wait_for(lock, kLongestSnapshotDelay, [&] { return !SnapshotLags(); });
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  // Only a pass of eviction that starts from now on can tell whether the disk still fails.
  const uint64_t stale_passes =
      eviction_passes_ + (evicting_ ? 1 : 0) + (recovering_ ? kRetriesInRecovery : 0);
  while (!HasRoom()) {
    const bool may_exceed = pool_.used() < kLeastRecoveryBytes || !UsageExceeds(2);
    if (recovering_ && absl::IsResourceExhausted(last_pass_) && may_exceed) break;
    if (eviction_passes_ > stale_passes && !last_pass_.ok()) {
      return WithContext(last_pass_, "memory is full, and rows cannot spill to disk");
    }
    if (std::chrono::steady_clock::now() > deadline) {
      return Unavailable("waited {} s for the disk to catch up", kLongestWait.count());
    }
    if (!std::exchange(writer_waiting_, true)) changed_.notify_all();
    changed_.wait_for(lock, std::chrono::milliseconds(100));
  }
  return OkStatus();
}

bool Tiers::ReturnSomeRows(bool evicted_lately) {
  if (UsageExceeds(kRoomyUsage)) return false;
  std::vector<std::pair<std::shared_ptr<Table>, double>> shares;
  double all_shares = 0;
  for (std::shared_ptr<Table>& table : LiveTables()) {
    if (!table->may_return()) continue;
    const KeyCount keys = table->KeysToReturn();
    const double share = ShareOfMemory(table->on_disk().sizes, static_cast<double>(keys.rows),
                                       static_cast<double>(keys.waiting));
    all_shares += share;
    shares.emplace_back(std::move(table), share);
  }
  if (evicted_lately && UsageExceeds(kRoomyUsage - all_shares)) return false;
  for (const auto& [table, share] : shares) {
    if (UsageExceeds(kRoomyUsage - share)) continue;
    const Status status = table->ReturnSomeRows(std::min(pool_.limit() / 32, kMostBytesPerReturn));
    // The table still works, and a call that needs an unreadable row reports the cause.
    LogIfError(status, "a variable that would fit in memory stays on disk");
    if (!status.ok()) table->ForbidReturn();
    return true;
  }
  return false;
}

// After a large request, one pass also takes all that is above the limit. Not so `after_failure`,
// since a disk that is nearly full may still have room for a small run.
StatusOr<size_t> Tiers::EvictOnce(bool after_failure) {
  const auto excess = [&](size_t used, size_t limit) {
    return after_failure ? 0 : used - std::min(used, limit);
  };
  const size_t rows = max_resident_rows_ == 0
                          ? 0
                          : max_resident_rows_ / 4 + excess(ResidentRecords(), max_resident_rows_);
  const size_t bytes = std::min(pass_bytes() + excess(pool_.used(), pool_.limit()), kMostPassBytes);
  return EvictColdRows(LiveTables(), *disk_, bytes, rows);
}

void Tiers::WriteTombstones() {
  for (const auto& table : LiveTables()) {
    if (!table->TakeManyErasures()) continue;
    LogIfError(EvictTombstones(*table, *disk_, pass_bytes()),
               "erased rows keep their disk space until memory is next short");
  }
}

void Tiers::MoveRowsUntilStopped() {
  MutexLock lock(mutex_);
  const auto must_act = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // Evicting adds to a snapshot's backlog. So while a snapshot lags, evict only if a write is
    // waiting for memory.
    return stopping_ || (!eviction_paused_ && (!SnapshotLags() || writer_waiting_) &&
                         UsageExceeds(kEvictionStart));
  };
  std::chrono::steady_clock::time_point room_needed_until;
  for (bool returning = false;;) {
    if (!changed_.wait_for(lock, std::exchange(returning, false) ? kIdlePassPause : kReturnInterval,
                           must_act)) {
      if (snapshots_ != 0) continue;
      evicting_ = true;
      lock.unlock();
      returning = ReturnSomeRows(std::chrono::steady_clock::now() < room_needed_until);
      if (!returning) WriteTombstones();
      lock.lock();
      evicting_ = false;
      changed_.notify_all();
      continue;
    }
    if (stopping_) return;
    evicting_ = true;
    writer_waiting_ = false;
    const bool after_failure = !last_pass_.ok();
    lock.unlock();
    const StatusOr<size_t> evicted = EvictOnce(after_failure);
    errors_.Note(BackgroundTask::kEviction, evicted.status());
    room_needed_until = std::chrono::steady_clock::now() + kEvictionMemory;
    lock.lock();
    evicting_ = false;
    ++eviction_passes_;
    last_pass_ = evicted.status();
    changed_.notify_all();
    if (!evicted.ok()) {
      changed_.wait_for(lock, kFailedPassPause, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        return stopping_ || writer_waiting_;
      });
      // A drop or a shrink may have freed enough memory. No retry will then come to clear the
      // error, so clear it here.
      if (!UsageExceeds(kEvictionStart)) errors_.Note(BackgroundTask::kEviction, OkStatus());
    } else if (*evicted == 0) {
      changed_.wait_for(lock, kIdlePassPause,
                        [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_; });
    }
  }
}

}  // namespace sparsekv
