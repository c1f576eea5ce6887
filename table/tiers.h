// What the tables of one store share: the memory budget, the disk, and the thread that moves rows
// from the one to the other.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "table/disk_tier.h"
#include "table/key_batch.h"
#include "table/memory_pool.h"

namespace sparsekv {

class Table;

struct TierOptions {
  PartitionRange range;
  size_t memory_bytes = 0;  // For rows, indexes, RocksDB and a snapshot together.
  Path directory;           // Of the database. Empty for memory only.
  Files files;
  uint32_t shards = 0;           // 0 chooses by the budget.
  size_t max_resident_rows = 0;  // A second limit, which lets tests spill small tables. 0 is none.
  bool direct_reads = false;     // Bypasses the page cache, for measuring the disk itself.
};

// Thread-safe. It must outlive its tables.
class Tiers {
 public:
  static StatusOr<std::unique_ptr<Tiers>> Open(const TierOptions& options);
  ~Tiers();

  // Give an `id` only to restore a table.
  std::shared_ptr<Table> NewTable(RecordSizes sizes, std::optional<TableId> id = std::nullopt,
                                  uint32_t epoch = 0);

  // Later tables get ids from this one up.
  void SkipIdsBelow(TableId id);

  // A write waits here first, holding nothing, while eviction or a snapshot lags. It then takes
  // the memory that it needs, so the budget is passed by at most the rows of the calls in flight.
  // A snapshot only slows it down, and never makes it fail.
  Status WaitForRoom();
  bool HasRoom() { return !Over(1); }
  // Call after taking memory, so that eviction can start ahead of need.
  void NoteGrowth();

  // While a store recovers, a full disk lets rows take up to twice their share of the budget. The
  // store could otherwise not open, and so nobody could drop a variable to make room.
  void SetRecovering(bool recovering) { recovering_ = recovering; }

  BackgroundErrors& errors() { return errors_; }
  MemoryPool& pool() { return pool_; }
  // Null in a store that is memory only.
  DiskTier* disk() const { return disk_.get(); }
  const Routes& routes() const { return routes_; }
  size_t budget_bytes() const { return budget_bytes_; }

  // Keeps the rows that the disk has for tables as they go. For closing.
  void StopPurging() { purging_ = false; }
  bool purging() const { return purging_; }

 private:
  friend class Snapshot;

  explicit Tiers(const TierOptions& options);

  std::vector<std::shared_ptr<Table>> LiveTables();
  // Whether rows take more than `share` of either limit.
  bool Over(double share);
  // A snapshot's buffers and backlog are all measured in these.
  size_t snapshot_chunk_bytes() const;
  bool SnapshotLags() const;
  void EvictUntilStopped();
  void NotifyAll();

  const Files files_;
  const Path directory_;
  const size_t budget_bytes_;
  const size_t max_resident_rows_;
  const Routes routes_;
  MemoryPool pool_;
  BackgroundErrors errors_;
  std::unique_ptr<DiskTier> disk_;  // Set by Open.
  std::atomic<bool> recovering_ = false;
  std::atomic<bool> purging_ = true;
  std::atomic<size_t> backlog_bytes_ = 0;  // Old values that the snapshot has yet to collect.

  Mutex tables_mutex_;
  std::vector<std::weak_ptr<Table>> tables_;  // Guarded by tables_mutex_.
  TableId next_id_ = 0;                       // Guarded by tables_mutex_.

  Mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  bool stopping_ = false;
  bool has_snapshot_ = false;
  // Since when another snapshot has been waiting for this one.
  std::optional<std::chrono::steady_clock::time_point> snapshot_wanted_since_;
  bool eviction_held_ = false;
  bool evicting_ = false;
  bool writer_waiting_ = false;
  uint64_t rounds_ = 0;
  Status last_round_;
  std::thread evictor_;
};

}  // namespace sparsekv
