// Whether a server can serve yet, and what it tells its clients until then.
#pragma once

#include <atomic>

#include "base/hash.h"
#include "base/mutex.h"
#include "engine/state/recovery_progress.h"
#include "rpc/wire/recovery_report.h"

namespace sparsekv {

class Handlers;
class Replica;

// Thread-safe.
class Readiness {
 public:
  void Note(RecoveryProgress progress) {
    advances_ = progress.advances;
    percent_ = static_cast<uint32_t>(100 * progress.share_done);
  }
  RecoveryReport report() const { return {id_, advances_, percent_}; }

  // Returns the handlers that it replaces.
  std::shared_ptr<Handlers> SetHandlers(std::shared_ptr<Handlers> handlers) {
    const MutexLock lock(mutex_);
    return std::exchange(handlers_, std::move(handlers));
  }
  // Null until the store is open, and under etcd, while the server is no primary.
  std::shared_ptr<Handlers> handlers() const {
    const MutexLock lock(mutex_);
    return handlers_;
  }

  // Without a check, the server is not ready. Once this returns, the earlier check is not running.
  void SetCheck(std::function<bool()> is_ready) {
    const MutexLock lock(check_mutex_);
    is_ready_ = std::move(is_ready);
  }
  bool IsReady() const {
    const MutexLock lock(check_mutex_);
    return is_ready_ && is_ready_();
  }

  // `replica` must outlive the server's calls.
  void SetReplica(Replica& replica) { replica_ = &replica; }
  // Null until the server has joined a cluster under etcd.
  Replica* replica() const { return replica_; }

 private:
  const uint64_t id_ = RandomId();
  std::atomic<uint64_t> advances_ = 0;
  std::atomic<uint32_t> percent_ = 0;
  std::atomic<Replica*> replica_ = nullptr;
  mutable Mutex check_mutex_;
  std::function<bool()> is_ready_ ABSL_GUARDED_BY(check_mutex_);
  mutable Mutex mutex_;
  std::shared_ptr<Handlers> handlers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
