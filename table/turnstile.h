// A mutex and a turnstile that spin before they sleep. They are held for a few microseconds, which
// is less than it costs to sleep and wake.
#pragma once

#include <atomic>
#include <condition_variable>

#include "base/mutex.h"

namespace sparsekv {

// Polls `done` for some tens of microseconds, and returns whether it became true.
template <typename Done>
bool SpinUntil(const Done& done) {
  for (int spins = 0; spins < 1000; ++spins) {
    if (done()) return true;
#ifdef __SSE2__
    __builtin_ia32_pause();
#endif
  }
  return false;
}

// A shard's lock. Take it with WriterLock. A shared lock can only be tried, and never waits.
class ABSL_LOCKABLE SpinningMutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    if (mutex_.try_lock()) return;
    ++waiters_;
    if (!SpinUntil([&] { return mutex_.try_lock(); })) mutex_.lock();
    --waiters_;
  }
  bool try_lock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) { return mutex_.try_lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

  // Spins briefly until no thread is waiting. A thread that locks in a loop calls it before each
  // lock, so as not to starve the others.
  void GiveWay() const {
    SpinUntil([&] { return waiters_ == 0; });
  }

  // Fails while a thread waits in lock(), since overlapping readers would otherwise starve it.
  bool try_lock_shared() ABSL_SHARED_TRYLOCK_FUNCTION(true) {
    return waiters_ == 0 && mutex_.try_lock_shared();
  }
  void unlock_shared() ABSL_UNLOCK_FUNCTION() { mutex_.unlock_shared(); }

 private:
  std::shared_mutex mutex_;
  std::atomic<uint32_t> waiters_ = 0;
};

// Lets the holders of turns 0, 1, 2, ... through in that order. Enter has no timeout, so every turn
// must be used, and its holder must not wait for anything slow before it leaves.
class Turnstile {
 public:
  void Enter(uint64_t turn) {
    const auto mine = [&] { return serving_ == turn; };
    if (SpinUntil(mine)) return;
    MutexLock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, mine);
    --sleepers_;
  }

  void Leave() {
    ++serving_;
    if (sleepers_ == 0) return;
    const MutexLock lock(mutex_);
    changed_.notify_all();
  }

 private:
  std::atomic<uint64_t> serving_ = 0;
  std::atomic<uint32_t> sleepers_ = 0;
  Mutex mutex_;  // Keeps Leave from notifying between a sleeper's check and its wait.
  std::condition_variable changed_;
};

}  // namespace sparsekv
