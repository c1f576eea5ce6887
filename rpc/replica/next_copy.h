// The store that a server builds during a resize, beside the one that it may be serving. It is
// filled as a backup's is: records are added to its log, and a LogMirror applies them.
#pragma once

#include "engine/copy/log_mirror.h"
#include "rpc/replica/live_membership.h"
#include "rpc/replica/options.h"
#include "sparsekv/v1/sparsekv.pb.h"

namespace sparsekv {

// Thread-safe. It deletes the store of a resize that was given up.
class NextCopy {
 public:
  struct Built {
    std::shared_ptr<Engine> store;
    std::shared_ptr<LogMirror> mirror;
  };

  // The mirror calls `on_progress`.
  NextCopy(ReplicaOptions options, Path root, std::shared_ptr<LiveMembership> membership,
           std::function<void()> on_progress);
  ~NextCopy();

  // `record` may be null.
  StatusOr<v1::MoveReply> Receive(const v1::MoveRequest& request, const EncodedRecord* record);

  // These two are for a layout that the map has committed.
  std::optional<uint32_t> ShareIn(uint64_t layout) const;
  // It has no store if a later resize has been committed since ShareIn.
  Built Take();

 private:
  Status Open(uint64_t layout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Close() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DeleteIfGivenUp() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status Settle(v1::MoveReply& reply) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const ReplicaOptions options_;
  const Path root_;
  const std::shared_ptr<LiveMembership> membership_;
  const std::function<void()> on_progress_;

  mutable Mutex mutex_;
  uint64_t layout_ ABSL_GUARDED_BY(mutex_) = 0;  // 0 while there is no store.
  Path folder_ ABSL_GUARDED_BY(mutex_);
  Built built_ ABSL_GUARDED_BY(mutex_);
  // The copies of a share get the same records in different orders, so each has a run of its own
  // until the last record.
  uint64_t run_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, uint64_t> last_numbers_ ABSL_GUARDED_BY(mutex_);  // By sender.
  std::optional<Periodic> cleaner_;
};

}  // namespace sparsekv
