// A hold on writes that ends by itself, whatever its owner is waiting for.
#pragma once

#include "base/threads.h"
#include "engine/state/barriers.h"

namespace sparsekv {

// Thread-safe. The destructor ends the hold.
class TimedHold {
 public:
  // `on_expiry` runs on another thread, if the time runs out.
  TimedHold(std::unique_ptr<Barriers::Barrier> hold, std::chrono::milliseconds time,
            std::function<void()> on_expiry)
      : on_expiry_(std::move(on_expiry)), end_(Clock::now() + time), hold_(std::move(hold)) {}

  // Makes it last until it is destroyed. Returns false if it has already ended.
  bool Keep() {
    const MutexLock lock(mutex_);
    end_ = Clock::time_point::max();
    return hold_ != nullptr;
  }

 private:
  using Clock = std::chrono::steady_clock;

  void EndIfDue() {
    const MutexLock lock(mutex_);
    if (!hold_ || Clock::now() <= end_) return;
    hold_.reset();
    on_expiry_();
  }

  const std::function<void()> on_expiry_;
  Mutex mutex_;
  Clock::time_point end_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Barriers::Barrier> hold_ ABSL_GUARDED_BY(mutex_);
  Periodic timer_{std::chrono::milliseconds(20), [this] { EndIfDue(); }};
};

}  // namespace sparsekv
