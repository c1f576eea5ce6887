// Waits that suit holds of a few microseconds, for which sleeping would cost more than the hold.
#pragma once

#include <atomic>
#include <condition_variable>
#include "base/mutex.h"

namespace sparsekv {

// Polls `done` for some tens of microseconds.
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

class SpinningMutex {
 public:
  void lock() {
    if (try_lock()) return;
    ++waiters_;
    if (!SpinUntil([&] { return try_lock(); })) mutex_.lock();
    --waiters_;
  }
  bool try_lock() { return mutex_.try_lock(); }
  void unlock() { mutex_.unlock(); }

  // For a thread that locks again and again, and would otherwise starve those who wait.
  void GiveWay() const {
    SpinUntil([&] { return waiters_ == 0; });
  }

  // Gives way to those who wait, whom overlapping readers would otherwise starve.
  bool try_lock_shared() { return waiters_ == 0 && mutex_.try_lock_shared(); }
  void unlock_shared() { mutex_.unlock_shared(); }

 private:
  std::shared_mutex mutex_;
  std::atomic<uint32_t> waiters_ = 0;
};

// Lets the holders of turns 0, 1, 2, ... through in that order. Every turn must be used, and its
// holder must not block on the way, which is what bounds the wait.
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
  Mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace sparsekv
