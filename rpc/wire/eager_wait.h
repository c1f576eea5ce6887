// Waits for the other side of a call, without sleeping if it tends to be quick.
#pragma once

#include <absl/functional/function_ref.h>

#include <chrono>
#include <thread>

namespace sparsekv {

// Waking a thread takes about 25 microseconds on a virtual machine, and a call has two such wakes.
// So if the last wait was short, the next one polls for a while first. After a long wait it sleeps
// at once, and wastes no CPU time. Not thread-safe.
class EagerWait {
 public:
  // `check` returns whether the wait is over. It may sleep only if its argument says so.
  bool For(absl::FunctionRef<bool(bool may_sleep)> check) {
    if (check(false)) return true;
    const auto limit = std::chrono::steady_clock::now() + kShort;
    while (was_short_ && std::chrono::steady_clock::now() < limit) {
      std::this_thread::yield();
      if (check(false)) return true;
    }
    const bool over = check(true);
    was_short_ = std::chrono::steady_clock::now() < limit;
    return over;
  }

 private:
  static constexpr std::chrono::microseconds kShort{200};

  bool was_short_ = false;
};

}  // namespace sparsekv
