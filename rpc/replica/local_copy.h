// A server's own copy of a share: its data directory, and the store in it. It opens, closes and
// promotes that store as the membership says, and takes what a primary sends.
#pragma once

#include <future>

#include "engine/copy/copied_files.h"
#include "engine/copy/log_mirror.h"
#include "rpc/replica/join.h"
#include "rpc/replica/next_copy.h"
#include "rpc/replica/primary.h"
#include "rpc/wire/recovery_report.h"

namespace sparsekv {

// How a copy reaches the server that takes clients' calls.
struct Frontend {
  // After a resize, the new store's groups take over from those of `earlier`, which may be null.
  std::function<Status(std::shared_ptr<Primary>, GroupHost* earlier)> serve;
  // Refuses new calls, and ends the jobs and the waits. Returns the host of the groups, or null.
  std::function<std::shared_ptr<GroupHost>()> withdraw;
};

// Thread-safe.
class LocalCopy {
 public:
  // One stream from a primary. Its thread owns it.
  struct Session {
    v1::CopyRequest::Open open;
    uint64_t number = 0;
    bool seeding = false;
    std::optional<FileReceiver> files;
    std::string contents;  // Of the messages that have `more`, and the one after them.
  };

  LocalCopy(ReplicaOptions options, Path root, CopyMarker record,
            std::shared_ptr<LiveMembership> membership, Dialer dial, Frontend frontend);

  // Does whatever the membership asks for now. It may take as long as a recovery.
  void Maintain();
  StatusOr<v1::CopyReply> Receive(Session& session, const v1::CopyRequest& request, Chain values);
  // Closes the store for good.
  Status Stop();

  // The calls below do not wait for those above.

  NextCopy& next_copy() { return next_copy_; }
  const Path& root() const { return root_; }
  // Adds what the membership does not know.
  void Complete(ServerReport& report) const;
  // Null while no store is open. It may be closed at any time.
  std::shared_ptr<Engine> store() const;
  // Set while the server opens its store, or applies its log, and may then become the primary.
  std::optional<RecoveryReport> recovery() const;
  // See LogMirror::lag. It is 0 unless the server is a backup.
  std::chrono::duration<double> apply_lag() const { return apply_lag_; }
  uint64_t rebuilds() const { return rebuilds_; }

 private:
  // A store that has left its role, and has yet to be closed.
  struct Retired {
    std::shared_ptr<Engine> store;
    std::shared_ptr<Primary> primary;
    std::shared_ptr<LogMirror> mirror;
    std::shared_ptr<GroupHost> groups;

    Status Close(bool make_point) const { return store ? store->Close(make_point) : OkStatus(); }
  };

  Path StorePath() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return record_.folder.empty() ? root_ : root_ / record_.folder;
  }
  Status FollowLayout() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Retired Retire() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Closes the store, and deletes its files.
  Status DeleteRows() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // `folder` is as in CopyMarker.
  Status DeleteFolder(const std::string& folder) const;
  Status Tend() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status Open(uint32_t share, bool has_rows = true) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status Close(bool make_point) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Closes the store, before its log is cut or deleted. With `all`, its rows no longer count.
  Status Distrust(bool all) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SyncIfWanted() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status GiveUpRows() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status Promote() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status Record(const CopyMarker& record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status RecordStanding() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteProblem(const Status& problem);

  // local_copy_receive.cc has these.
  Status ReceiveLocked(Session& session, const v1::CopyRequest& request, Chain& values,
                       v1::CopyReply& reply) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status Describe(v1::CopyReply& reply) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status CutBack(const Session& session, uint32_t share, uint64_t position)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status Append(const Session& session, Receipt first) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status CheckMayDiscard() const;

  const ReplicaOptions options_;
  const Files& files_;
  const Path root_;
  const std::shared_ptr<LiveMembership> membership_;
  const Dialer dial_;
  const Frontend frontend_;
  const uint64_t recovery_id_ = RandomId();
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> recovering_ = false;
  std::atomic<uint64_t> advances_ = 0;
  std::atomic<uint32_t> percent_ = 0;
  std::atomic<bool> recorded_intact_;
  std::atomic<uint64_t> rebuilds_ = 0;
  std::atomic<std::chrono::duration<double>> apply_lag_{};
  NextCopy next_copy_;

  // Held through every change of the store, however slow.
  Mutex mutex_;
  CopyMarker record_ ABSL_GUARDED_BY(mutex_);
  // An open store has exactly one of these two.
  std::shared_ptr<LogMirror> mirror_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Primary> primary_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point retry_at_ ABSL_GUARDED_BY(mutex_);
  uint64_t sessions_ ABSL_GUARDED_BY(mutex_) = 0;  // Only the last one counts.
  // Closes and deletes the store of the last layout, while the new one already serves.
  std::future<void> retiring_ ABSL_GUARDED_BY(mutex_);
  // That store's groups, and the term in which they may be taken over.
  std::shared_ptr<GroupHost> earlier_groups_ ABSL_GUARDED_BY(mutex_);
  uint64_t term_of_switch_ ABSL_GUARDED_BY(mutex_) = 0;

  mutable Mutex quick_mutex_;
  std::shared_ptr<Engine> store_ ABSL_GUARDED_BY(quick_mutex_);  // It changes only under mutex_.
  Status problem_ ABSL_GUARDED_BY(quick_mutex_);
};

}  // namespace sparsekv
