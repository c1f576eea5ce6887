// A server's own copy of a share: its data directory, and the store in it. It opens, closes and
// promotes that store as the membership says, and takes what a primary sends.
#pragma once

#include "engine/copy/copied_files.h"
#include "engine/copy/log_mirror.h"
#include "rpc/replica/join.h"
#include "rpc/replica/primary.h"
#include "rpc/wire/recovery_report.h"

namespace sparsekv {

// How a copy reaches the server that takes clients' calls.
struct Frontend {
  std::function<Status(std::shared_ptr<Primary>)> serve;
  // Refuses new calls, and ends the jobs and the waits.
  std::function<void()> withdraw;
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

  // These four do not wait for the calls above.

  // Adds what the membership does not know.
  void Complete(ServerReport& report) const;
  // Null while no store is open. It may be closed at any time.
  std::shared_ptr<Engine> store() const;
  // Set while the server opens its store, or applies its log, and may then become the primary.
  std::optional<RecoveryReport> recovery() const;
  uint64_t rebuilds() const { return rebuilds_; }

 private:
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

  // Held through every change of the store, however slow.
  Mutex mutex_;
  CopyMarker record_ ABSL_GUARDED_BY(mutex_);
  // An open store has exactly one of these two.
  std::shared_ptr<LogMirror> mirror_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Primary> primary_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point retry_at_ ABSL_GUARDED_BY(mutex_);
  uint64_t sessions_ ABSL_GUARDED_BY(mutex_) = 0;  // Only the last one counts.

  mutable Mutex quick_mutex_;
  std::shared_ptr<Engine> store_ ABSL_GUARDED_BY(quick_mutex_);  // It changes only under mutex_.
  Status problem_ ABSL_GUARDED_BY(quick_mutex_);
};

}  // namespace sparsekv
