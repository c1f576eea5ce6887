// A store's data directory. Recovers the store from it, syncs the log, and makes the recovery
// points that keep the log short.
#pragma once

#include "base/mutex.h"
#include "base/threads.h"
#include "engine/log/log_tail.h"
#include "engine/state/directory_names.h"
#include "engine/state/prepared_change.h"
#include "engine/state/recovery_progress.h"
#include "engine/state/replay_estimate.h"
#include "sparsekv/large_scale_kv.h"

namespace sparsekv {

// Thread-safe, except for StartRun and Close.
class DataDirectory {
 public:
  struct Options {
    LargeScaleKV::Options store;
    TierOptions tiers;
    // Log size that triggers a recovery point. With 0, it depends on the memory in use, and on
    // the time that a replay would take.
    uint64_t log_bytes_per_point = 0;
    RecoveryCallback on_recovery = nullptr;
    // The store makes no changes of its own until StartRun. A LogMirror feeds it meanwhile.
    bool as_backup = false;
  };

  // A recovery point whose files stay while a new backup copies them.
  struct PinnedPoint {
    RecoveryPoint point;
    std::string recovery_file;  // Its contents.
    std::unique_ptr<LogTail> tail;
  };

  // Creates the directory, or recovers the store in it.
  static StatusOr<std::unique_ptr<DataDirectory>> Open(const Options& options);
  DataDirectory(const Options& options, Path root);

  StoreState& state() { return *state_; }
  const Path& root() const { return root_; }
  const Files& files() const { return files_; }
  // Whether a canonical path is the data directory itself, or lies in a subdirectory that the store
  // manages and may delete.
  bool Owns(const Path& path) const;
  uint64_t log_bytes() const { return log_->bytes(); }
  Log& log() { return *log_; }
  // The bytes at the end of a backup's log that are not yet applied. No recovery point frees them.
  std::atomic<uint64_t>& unapplied_bytes() { return unapplied_bytes_; }

  // Lets the store log changes of its own. Open calls it, except for a backup. `backups` may be
  // null, or must outlive Close.
  Status StartRun(Backups* backups);

  // Call it before a write. It waits while the log is too long, its last sync has failed, or the
  // disk reserve is lent out.
  Status WaitForLogRoom();
  // Runs `work`. If that fails as it would on a full disk, frees all but `kept_bytes` of the disk
  // reserve and runs it again. Use it only to open the store, or for work that frees space.
  Status EvenOnFullDisk(absl::FunctionRef<Status()> work, uint64_t kept_bytes = 0);
  // Returns a folder for a change's files, or null if the store keeps no log.
  std::unique_ptr<ReplayParts> NewReplayParts();
  // Removes the folder of a change that is finished or undone. If it may have parts, they stay
  // until the next recovery point, after which replay no longer needs them.
  void RemoveReplayParts(const std::string& folder, bool may_have_parts);
  // The changes that were prepared and not finished when the store last stopped. Call it once.
  std::vector<PreparedChange> TakePreparedChanges() { return std::move(prepared_); }
  Status MakeRecoveryPoint();
  // Asks for a recovery point in the background. Call it after a drop, load or configure: these
  // leave files that only a recovery point frees, and can be slow to replay.
  void RequestRecoveryPoint();

  // Pins a recent recovery point, which it may first have to make. The directory must outlive the
  // result.
  StatusOr<std::shared_ptr<PinnedPoint>> PinRecentPoint();

  // With `make_point`, it makes a last recovery point, so that there is no log to replay. No other
  // call may be running.
  Status Close(bool make_point);

 private:
  Status Lock();
  Status MakeFilesPrivate() const;
  Status Recover();
  StatusOr<LogContents> RestoreAndReplay(const RecoveryPoint& point);
  Status RemoveOtherPoints() ABSL_EXCLUSIVE_LOCKS_REQUIRED(making_mutex_);
  // Removes the files that the last recovery point has made unnecessary, unless a backup needs
  // them.
  void RemoveCovered() ABSL_EXCLUSIVE_LOCKS_REQUIRED(making_mutex_);
  // Does nothing in a store that cannot have backups.
  Status TellBackups(const Json& note);
  void TellBackupsOfRemoval(const std::string& folder);
  bool ChangedSinceLastPoint();
  WorkDone WorkSoFar();
  // The log's length, as a multiple of that at which a recovery point is due.
  double LogFullness();
  // Whether a recovery point would free much disk space, that only the last one still holds.
  bool LastPointWastesDisk();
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
  std::vector<PreparedChange> prepared_;

  Mutex making_mutex_;  // Held while a recovery point is made. Taken before mutex_.
  // The number of the last recovery point tried, and the number and position of the last one
  // committed.
  uint64_t last_number_ ABSL_GUARDED_BY(making_mutex_) = 0;
  uint64_t saved_number_ ABSL_GUARDED_BY(making_mutex_) = 0;
  uint64_t saved_position_ ABSL_GUARDED_BY(making_mutex_) = 0;
  std::vector<std::weak_ptr<PinnedPoint>> pinned_ ABSL_GUARDED_BY(making_mutex_);
  // The directories of ReplayParts that only covered log records name.
  std::vector<std::string> covered_loads_ ABSL_GUARDED_BY(making_mutex_);
  std::atomic<bool> kept_for_backups_ = false;  // RemoveCovered has left something for later.
  std::atomic<uint64_t> unapplied_bytes_ = 0;

  Mutex mutex_;
  std::condition_variable attempted_;  // Notified after each attempt at a recovery point.
  uint64_t attempts_ ABSL_GUARDED_BY(mutex_) = 0;
  Status last_attempt_ ABSL_GUARDED_BY(mutex_);
  // The directories of ReplayParts that the next recovery point will remove.
  std::vector<std::string> logged_loads_ ABSL_GUARDED_BY(mutex_);

  // The last recovery point: its RocksDB files, and the work that had been done when it began.
  Mutex last_point_mutex_;
  std::vector<StoredFile> last_files_ ABSL_GUARDED_BY(last_point_mutex_);
  WorkDone last_work_ ABSL_GUARDED_BY(last_point_mutex_);

  std::atomic<bool> point_requested_ = false;
  // Set by a waiting write or a new request, to cut short the pause after a failed recovery point.
  std::atomic<bool> skip_retry_pause_ = false;
  // Used only by point_maker_'s thread.
  bool purge_unfinished_ = false;  // The last recovery point has rows of a dropped variable.
  std::chrono::seconds retry_pause_{0};
  std::chrono::steady_clock::time_point retry_at_;

  std::unique_ptr<Periodic> syncer_;
  std::unique_ptr<Periodic> point_maker_;
};

}  // namespace sparsekv
