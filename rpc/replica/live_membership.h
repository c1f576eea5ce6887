// A server's Membership, with the lock and the clock that its threads share.
#pragma once

#include <condition_variable>
#include <functional>

#include "base/mutex.h"
#include "rpc/replica/membership.h"

namespace sparsekv {

// Thread-safe. The functions that it is given run under its lock, so they must be quick.
class LiveMembership {
 public:
  using Time = Membership::Time;

  // Unlike the steady clock, it goes on while the machine is suspended, so that a lease ends then.
  static Time Now() {
    timespec now{};
    clock_gettime(CLOCK_BOOTTIME, &now);
    return std::chrono::seconds(now.tv_sec) + Time(now.tv_nsec);
  }

  LiveMembership(ServerId self, ClusterMap map, Membership::Start start)
      : membership_(self, std::move(map), start, Now(), {}) {}

  // `function` takes the Membership. Its result is copied.
  template <typename Function>
  auto Read(const Function& function) const {
    const MutexLock lock(mutex_);
    return std::invoke(function, membership_);
  }
  template <typename Function>
  auto Change(const Function& function) {
    const MutexLock lock(mutex_);
    changed_.notify_all();  // The waiters go on only after the function.
    return std::invoke(function, membership_);
  }
  // Returns false if the timeout comes first.
  template <typename Function>
  bool Await(std::chrono::milliseconds timeout, const Function& ready) const {
    MutexLock lock(mutex_);
    const auto is_ready = [&]()
                              ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return ready(membership_); };
    return is_ready() || changed_.wait_for(lock, timeout, is_ready);
  }

 private:
  mutable Mutex mutex_;
  mutable std::condition_variable changed_;
  Membership membership_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
