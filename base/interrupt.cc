#include "base/interrupt.h"

namespace sparsekv {
namespace {

thread_local InterruptScope* innermost = nullptr;

}  // namespace

InterruptScope::InterruptScope(absl::FunctionRef<bool()> interrupted)
    : interrupted_(interrupted), outer_(std::exchange(innermost, this)) {}

InterruptScope::~InterruptScope() { innermost = outer_; }

Status CheckInterrupt() {
  InterruptScope* const scope = innermost;
  if (scope == nullptr) return OkStatus();
  const auto now = std::chrono::steady_clock::now();
  if (now - scope->asked_ < kInterruptInterval / 2) return OkStatus();
  scope->asked_ = now;
  if (!scope->interrupted_()) return OkStatus();
  scope->fired_ = true;
  return absl::CancelledError("interrupted");
}

Status WaitFor(std::condition_variable& changed, MutexLock& lock, std::chrono::milliseconds timeout,
               absl::FunctionRef<bool()> ready) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!changed.wait_for(lock, std::min(timeout, kInterruptInterval), ready)) {
    RETURN_IF_ERROR(CheckInterrupt());
    if (std::chrono::steady_clock::now() < deadline) continue;
    return absl::DeadlineExceededError(
        fmt::format("gave up after {} s", std::chrono::duration<double>(timeout).count()));
  }
  return OkStatus();
}

}  // namespace sparsekv
