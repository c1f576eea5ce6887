// One memory budget for several stores in a process. A server has two during a resize: the one that
// it serves, and the one that it builds.
#pragma once

#include <atomic>
#include <vector>

#include "base/mutex.h"

namespace sparsekv {

class Tiers;

// Thread-safe.
class SharedBudget {
 public:
  void Add(Tiers& member) {
    const MutexLock lock(mutex_);
    members_.push_back(&member);
    size_ = members_.size();
  }
  void Remove(const Tiers& member) {
    const MutexLock lock(mutex_);
    std::erase(members_, &member);
    size_ = members_.size();
  }

  // `visit` runs under a lock that is taken with a Tiers' lock held, so it must not take those.
  template <typename Visit>
  void ForOthers(const Tiers& member, const Visit& visit) const {
    if (size_ < 2) return;
    const MutexLock lock(mutex_);
    for (Tiers* other : members_) {
      if (other != &member) visit(*other);
    }
  }

 private:
  std::atomic<size_t> size_ = 0;  // Lets a lone store skip the lock.
  mutable Mutex mutex_;
  std::vector<Tiers*> members_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
