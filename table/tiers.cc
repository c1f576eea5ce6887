#include "table/tiers.h"

#include <algorithm>
#include <bit>

#include "base/threads.h"
#include "table/eviction.h"
#include "table/table.h"

namespace sparsekv {
namespace {

// Eviction starts at this share of the limit. Writers use the rest while it works or is held.
constexpr double kEvictionStart = 0.92;
// A retry after a failed round, or after one that found every row pinned.
constexpr std::chrono::milliseconds kFailedRoundPause{500};
constexpr std::chrono::milliseconds kIdleRoundPause{1};

size_t DiskShare(size_t budget_bytes) { return budget_bytes / 6; }

// It comes on top of the budget, and must exceed the size at which a snapshot starts to collect it.
size_t MaxBacklog(size_t budget_bytes) {
  return std::clamp(budget_bytes / 32, 12 * kMiB, 32 * kMiB);
}

// Few shards waste less in part-filled blocks, and give each lookup a longer run of keys. Many keep
// each index rebuild short.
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
  std::unique_ptr<DiskTier> disk;
  if (!options.directory.empty()) {
    ASSIGN_OR_RETURN(disk, DiskTier::Open(options.files, options.directory,
                                          DiskShare(options.memory_bytes), options.direct_reads));
  }
  return std::make_unique<Tiers>(options, std::move(disk));
}

Tiers::Tiers(const TierOptions& options, std::unique_ptr<DiskTier> disk)
    : budget_bytes_(options.memory_bytes),
      max_resident_rows_(options.max_resident_rows),
      routes_(options.range, ShardCount(options)),
      pool_(budget_bytes_ - (disk ? DiskShare(budget_bytes_) : 0), /*strict=*/disk == nullptr),
      disk_(std::move(disk)) {
  if (disk_) evictor_ = std::thread([this] { EvictUntilStopped(); });
}

Tiers::~Tiers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (evictor_.joinable()) evictor_.join();
}

std::shared_ptr<Table> Tiers::NewTable(RecordSizes sizes, std::optional<TableId> id,
                                       uint32_t epoch) {
  const std::lock_guard lock(tables_mutex_);
  auto table = std::make_shared<Table>(*this, id.value_or(next_id_), sizes, epoch);
  next_id_ = std::max(next_id_, table->id() + 1);
  std::erase_if(tables_, [](const std::weak_ptr<Table>& entry) { return entry.expired(); });
  tables_.push_back(table);
  return table;
}

std::vector<std::shared_ptr<Table>> Tiers::LiveTables() {
  std::vector<std::shared_ptr<Table>> live;
  const std::lock_guard lock(tables_mutex_);
  for (const std::weak_ptr<Table>& entry : tables_) {
    if (std::shared_ptr<Table> table = entry.lock()) live.push_back(std::move(table));
  }
  return live;
}

bool Tiers::Over(double share) {
  if (!disk_) return false;
  if (static_cast<double>(pool_.used()) > share * static_cast<double>(pool_.limit())) return true;
  if (max_resident_rows_ == 0) return false;
  size_t records = 0;
  for (const auto& table : LiveTables()) records += table->stats().records;
  return static_cast<double>(records) > share * static_cast<double>(max_resident_rows_);
}

bool Tiers::SnapshotLags() const { return backlog_bytes_ > MaxBacklog(budget_bytes_); }

void Tiers::NotifyAll() {
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

void Tiers::NoteGrowth() {
  if (Over(kEvictionStart)) NotifyAll();
}

Status Tiers::WaitForRoom() {
  if (HasRoom() && !SnapshotLags()) return OkStatus();
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  std::unique_lock lock(mutex_);
  // Only a round that starts from now on can tell whether the disk still fails.
  const uint64_t stale_rounds = rounds_ + (evicting_ ? 1 : 0);
  while (!HasRoom() || SnapshotLags()) {
    if (rounds_ > stale_rounds && !last_round_.ok()) {
      return WithContext(last_round_, "memory is full, and rows cannot spill to disk");
    }
    if (std::chrono::steady_clock::now() > deadline) {
      return Unavailable("waited {} s for the disk to catch up", kLongestWait.count());
    }
    if (!std::exchange(writer_waiting_, true)) changed_.notify_all();
    changed_.wait_for(lock, std::chrono::milliseconds(100));
  }
  return OkStatus();
}

void Tiers::EvictUntilStopped() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] {
      return stopping_ || (!eviction_held_ && !SnapshotLags() && Over(kEvictionStart));
    });
    if (stopping_) return;
    evicting_ = true;
    writer_waiting_ = false;
    lock.unlock();
    const size_t round_bytes = std::min(pool_.limit() / 32, 4 * kMiB);
    const StatusOr<size_t> evicted =
        EvictColdRows(LiveTables(), *disk_, round_bytes, max_resident_rows_ / 4);
    lock.lock();
    evicting_ = false;
    ++rounds_;
    last_round_ = evicted.status();
    changed_.notify_all();
    if (!evicted.ok()) {
      changed_.wait_for(lock, kFailedRoundPause, [&] { return stopping_ || writer_waiting_; });
    } else if (*evicted == 0) {
      changed_.wait_for(lock, kIdleRoundPause, [&] { return stopping_; });
    }
  }
}

}  // namespace sparsekv
