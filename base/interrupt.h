// Lets the caller of a long call cancel it, as Python does on Ctrl-C.
#pragma once

#include <absl/functional/function_ref.h>

#include <chrono>
#include <condition_variable>

#include "base/mutex.h"
#include "base/status.h"

namespace sparsekv {

// Long waits call CheckInterrupt this often.
inline constexpr std::chrono::milliseconds kInterruptInterval{100};

// While it exists, CheckInterrupt on this thread polls `interrupted`, at most twice in each
// kInterruptInterval.
class InterruptScope {
 public:
  explicit InterruptScope(absl::FunctionRef<bool()> interrupted);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

  bool fired() const { return fired_; }

 private:
  friend Status CheckInterrupt();

  const absl::FunctionRef<bool()> interrupted_;
  InterruptScope* const outer_;
  std::chrono::steady_clock::time_point asked_ = std::chrono::steady_clock::now();
  bool fired_ = false;
};

// Returns Cancelled if this thread's InterruptScope reports an interrupt. The error does not stick,
// so the clean-up that follows can make calls of its own.
Status CheckInterrupt();

// Waits until `ready`, unless the timeout or an interrupt comes first.
Status WaitFor(std::condition_variable& changed, MutexLock& lock, std::chrono::milliseconds timeout,
               absl::FunctionRef<bool()> ready);

}  // namespace sparsekv
