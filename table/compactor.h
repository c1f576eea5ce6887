// Adds files to RocksDB, and runs all of its compactions, as table/merge_plan.h plans them.
//
// RocksDB stops at its first background error, and in 7.8 DB::Resume can hang or abort. So we hide
// such errors from RocksDB, and this class reports them and tries again. That is safe because there
// are no memtables to lose, and recovery starts from a checkpoint and never from the live database.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <thread>

#include "base/background_errors.h"
#include "table/fence_cutter.h"
#include "table/merge_plan.h"

namespace rocksdb {
class DB;
}

namespace sparsekv {

std::vector<DiskFile> ListFiles(rocksdb::DB& db);

// Thread-safe. It must outlive the database, and `errors` must outlive it.
class Compactor {
 public:
  explicit Compactor(BackgroundErrors& errors) : errors_(errors) {}

  void Install(rocksdb::Options& options);
  // Call these once the database is open, and before it closes. Nothing is merged until the first
  // call of Add, so a store that only reads rewrites nothing.
  void Attach(rocksdb::DB& db) { db_ = &db; }
  void Stop();

  // Moves the files, which must not overlap, into the database: all or none. It first waits while
  // there are too many runs, and fails if merging them does. `loading` puts off most merges until
  // the next call without it, or EndLoading.
  Status Add(const std::vector<std::string>& paths, uint64_t bytes, bool loading);
  void EndLoading();

  // Writes again, each by itself, the files that pass `test`. Returns Aborted if a merge has one.
  Status Rewrite(const std::function<bool(const DiskFile&)>& test);
  // Call it after anything else that may have written to RocksDB's manifest.
  void AllowDeletions();

 private:
  class ErrorHider;

  void StartMerging(bool loading);
  bool HasRoom(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status WaitForRoom(uint64_t bytes, bool loading);
  void MergeUntilStopped();
  Status Run(Merge merge);
  Status CutAtFencesIfTooLarge(Merge merge, DiskPosition from);
  Status EmptyLevel0();
  // Returns Aborted if the files have changed, or another compaction has one.
  Status Compact(std::span<const DiskFile> files, int output_level);

  BackgroundErrors& errors_;
  FenceCutter cutter_;
  rocksdb::DB* db_ = nullptr;
  // RocksDB disables the deletion of files once for each failed write to its manifest.
  std::atomic<uint64_t> deletion_holds_ = 0;

  Mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::thread> workers_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool loading_ ABSL_GUARDED_BY(mutex_) = false;
  Levels busy_ ABSL_GUARDED_BY(mutex_);
  // The size of the running merge that has each level, or 0.
  std::array<uint64_t, kLevels> merging_bytes_ ABSL_GUARDED_BY(mutex_) = {};
  uint64_t waits_for_room_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t failures_ ABSL_GUARDED_BY(mutex_) = 0;
  Status last_failure_ ABSL_GUARDED_BY(mutex_);
  size_t workers_pausing_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sparsekv
