#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>

#include "base/status.h"

namespace sparsekv {

// Lets a store close while other threads call it. Thread-safe.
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

  // Returns once no pass is held.
  void Close() {
    closed_ = true;
    const std::lock_guard wait_for_passes(mutex_);
  }

  bool closed() const { return closed_; }

 private:
  std::atomic<bool> closed_ = false;
  std::shared_mutex mutex_;
};

}  // namespace sparsekv
