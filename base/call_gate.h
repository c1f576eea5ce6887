// Lets a store close while other threads are calling it.
#pragma once

#include <atomic>

#include "base/mutex.h"
#include "base/status.h"

namespace sparsekv {

// Thread-safe.
class CallGate {
 public:
  using Pass = std::shared_lock<std::shared_mutex>;

  // Hold the pass for as long as the call uses the store.
  StatusOr<Pass> Enter() {
    // Checking first keeps a stream of new calls from starving Close.
    if (!closed_) {
      Pass pass(mutex_);
      if (!closed_) return pass;
    }
    return FailedPrecondition("the store is closed");
  }

  // Refuses new calls, and waits until every pass has been released.
  void Close() {
    closed_ = true;
    const WriterLock wait_for_passes(mutex_);
  }

  bool closed() const { return closed_; }

 private:
  std::atomic<bool> closed_ = false;
  SharedMutex mutex_;  // Keeps calls apart from Close. Each Pass holds it shared.
};

}  // namespace sparsekv
