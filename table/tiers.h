// What the tables of one store share: the memory budget, the disk, and the thread that moves rows
// from memory to disk and back.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "base/threads.h"
#include "table/disk_tier.h"
#include "table/key_batch.h"
#include "table/memory_pool.h"
#include "table/shared_budget.h"

namespace sparsekv {

class Table;

struct TierOptions {
  PartitionRange range;
  size_t memory_bytes = 0;  // For rows, indexes, RocksDB and a snapshot together.
  Path directory;           // Where RocksDB keeps its files. Empty for memory only.
  Files files;
  uint32_t shards = 0;  // 0 chooses by the budget.
  // A limit on records in memory, so that tests can spill small tables. 0 means no limit.
  size_t max_resident_rows = 0;
  bool direct_reads = false;  // Bypasses the page cache, for measuring the disk itself.
  // The stores that have the same one count each other's memory against `memory_bytes`.
  std::shared_ptr<SharedBudget> shared_budget = nullptr;
};

// Thread-safe. It must outlive its tables.
class Tiers {
 public:
  static StatusOr<std::unique_ptr<Tiers>> Open(const TierOptions& options);
  ~Tiers();

  // Give an `id` only to restore a table.
  std::shared_ptr<Table> NewTable(RecordSizes sizes, std::optional<TableId> id = std::nullopt,
                                  uint32_t epoch = 0);

  // Makes sure that later tables get ids of at least `id`.
  void SkipIdsBelow(TableId id);
  TableId TakeTableId();

  // Call it before a write, with no locks or pins held. It waits while eviction or a snapshot lags.
  // The write then takes whatever memory it needs, so the budget is exceeded by at most the rows of
  // the calls in flight. A lagging snapshot delays the write, but never fails it.
  Status WaitForRoom();
  bool HasRoom();
  // How many records of this size fit in the fraction `share` of the rows' memory.
  size_t RecordsWithin(double share, size_t record_bytes) const;
  // Whether the rows' memory has room for this many more full and other records, with enough left
  // that eviction does not start. Always true without a disk.
  bool HasRoomFor(RecordSizes sizes, double full, double others);
  // Call after taking memory, so that eviction can start ahead of need.
  void NoteGrowth();

  // Counts the keys written to tables that have spilled.
  void NoteSpilledWrite(size_t keys) { spilled_keys_written_ += keys; }
  uint64_t spilled_keys_written() const { return spilled_keys_written_; }

  // While a store recovers on a full disk, rows may take more than their share of the budget.
  // Otherwise the store could not open, and nobody could drop a variable to make room.
  void SetRecovering(bool recovering);

  BackgroundErrors& errors() { return errors_; }
  MemoryPool& pool() { return pool_; }
  // Null in a store that is memory only.
  DiskTier* disk() const { return disk_.get(); }
  const Routes& routes() const { return routes_; }
  size_t budget_bytes() const { return budget_bytes_; }

  // From now on, destroying a table leaves its rows on disk. Call it when closing the store.
  void StopPurging() { purging_ = false; }
  bool purging() const { return purging_; }

 private:
  friend class Snapshot;

  explicit Tiers(const TierOptions& options);

  std::vector<std::shared_ptr<Table>> LiveTables();
  // Whether rows take more than the fraction `share` of the pool's limit or of max_resident_rows.
  // Always false without a disk.
  bool UsageExceeds(double share);
  // What the other stores of the shared budget take.
  size_t BytesOfOthers() const;
  double ShareOfMemory(RecordSizes sizes, double full, double others) const;
  // The size of a snapshot's chunk. Its buffers and the limit on its backlog are multiples of this.
  size_t snapshot_chunk_bytes() const;
  bool SnapshotLags() const;
  size_t ResidentRecords();
  // A pass of eviction writes one run. The larger it is, the less often its rows are merged.
  size_t pass_bytes() const;
  void MoveRowsUntilStopped();
  StatusOr<size_t> EvictOnce(bool after_failure);
  // These run while there is nothing to evict. ReturnSomeRows returns false if no table that has
  // spilled should return to memory.
  bool ReturnSomeRows(bool evicted_lately);
  void WriteTombstones();
  void DropIdleListings();
  void NotifyAll();

  const Files files_;
  const Path directory_;
  const size_t budget_bytes_;
  const size_t max_resident_rows_;
  const Routes routes_;
  const std::shared_ptr<SharedBudget> shared_budget_;
  MemoryPool pool_;
  BackgroundErrors errors_;
  std::unique_ptr<DiskTier> disk_;  // Set by Open.
  std::atomic<bool> recovering_ = false;
  std::atomic<bool> purging_ = true;
  std::atomic<uint64_t> spilled_keys_written_ = 0;
  std::atomic<size_t> backlog_bytes_ = 0;  // Old values that the snapshot has yet to collect.

  Mutex tables_mutex_;
  std::vector<std::weak_ptr<Table>> tables_ ABSL_GUARDED_BY(tables_mutex_);
  TableId next_id_ ABSL_GUARDED_BY(tables_mutex_) = 0;

  Mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_snapshot_ ABSL_GUARDED_BY(mutex_) = false;  // One is collecting the rows in memory.
  size_t snapshots_ ABSL_GUARDED_BY(mutex_) = 0;       // Counts those that read the disk too.
  // When another snapshot began to wait for the current one.
  std::optional<std::chrono::steady_clock::time_point> snapshot_wanted_since_
      ABSL_GUARDED_BY(mutex_);
  bool eviction_paused_ ABSL_GUARDED_BY(mutex_) = false;
  bool evicting_ ABSL_GUARDED_BY(mutex_) = false;  // Also set while rows return to memory.
  bool writer_waiting_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t eviction_passes_ ABSL_GUARDED_BY(mutex_) = 0;
  Status last_pass_ ABSL_GUARDED_BY(mutex_);

  std::thread evictor_;  // Started by Open, if there is a disk.
  Periodic listing_sweeper_{std::chrono::seconds(15), [this] { DropIdleListings(); }};
};

}  // namespace sparsekv
