// A store's directory: opens it, keeps its log short and synced, and closes it.
#pragma once

#include "base/mutex.h"
#include "base/threads.h"
#include "engine/state/disk_reserve.h"
#include "engine/state/recovery_point.h"
#include "engine/state/recovery_progress.h"
#include "sparsekv/large_scale_kv.h"

namespace sparsekv {

inline constexpr std::string_view kLockFile = "LOCK";

// Thread-safe, except for Close.
class DataDirectory {
 public:
  struct Options {
    LargeScaleKV::Options store;
    TierOptions tiers;
    uint64_t log_bytes_per_point = 0;  // 0 chooses by the memory in use.
    RecoveryCallback on_recovery = nullptr;
  };

  // Creates the directory, or recovers the store in it.
  static StatusOr<std::unique_ptr<DataDirectory>> Open(const Options& options);
  DataDirectory(const Options& options, Path root);

  StoreState& state() { return *state_; }
  // Whether a canonical path is in a directory that the store may delete.
  bool Owns(const Path& path) const;
  uint64_t log_bytes() const { return log_->bytes(); }

  // A write waits here first while the log is far ahead of the recovery points.
  Status WaitForLogRoom();
  // Runs `work`. If that fails for lack of disk space, runs it again with the reserve, less
  // `kept_bytes`. It is for work that makes room.
  Status EvenOnFullDisk(absl::FunctionRef<Status()> work, uint64_t kept_bytes = 0);
  // For a load. Null in a store without a log.
  std::unique_ptr<ReplayParts> KeepParts() const;
  // Takes over the parts of a load that is in the log.
  void RemoveAfterNextPoint(ReplayParts& parts);
  Status MakeRecoveryPoint();
  // After a drop, load or rewrite, which leave files to free and are slow to replay.
  void RequestRecoveryPoint();

  // Leaves a recovery point and no log. Nothing else may be running.
  Status Close();

 private:
  Status Lock();
  Status KeepOthersOut() const;
  Status Recover();
  StatusOr<LogContents> RestoreAndReplay(const RecoveryPoint& point);
  Status RemoveOtherPoints(const RecoveryPoint& current);
  uint64_t LogBytesPerPoint();
  void MakePointIfDue();
  void SyncLog();
  void Note(BackgroundTask task, const Status& outcome) {
    state_->tiers().errors().Note(task, outcome);
  }

  const Options options_;
  const Files& files_;
  const Path root_;
  std::unique_ptr<FileLock> lock_;
  DiskReserve reserve_{root_};
  std::unique_ptr<Log> log_;
  std::unique_ptr<StoreState> state_;

  Mutex making_mutex_;           // Held while a point is made.
  uint64_t last_number_ = 0;     // Guarded by making_mutex_.
  uint64_t saved_position_ = 0;  // Guarded by making_mutex_.

  Mutex mutex_;
  std::condition_variable attempted_;
  uint64_t attempts_ = 0;                  // Guarded by mutex_.
  Status last_attempt_;                    // Guarded by mutex_.
  std::vector<std::string> logged_loads_;  // Their directories. Guarded by mutex_.

  std::atomic<bool> point_requested_ = false;
  // A write that waits, or a new request, cuts short the pause after a failed point.
  std::atomic<bool> hurried_ = false;
  // The point maker's own.
  std::chrono::seconds retry_pause_{0};
  std::chrono::steady_clock::time_point retry_at_;

  std::unique_ptr<Periodic> syncer_;
  std::unique_ptr<Periodic> point_maker_;
};

}  // namespace sparsekv
