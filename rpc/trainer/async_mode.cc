// Pushes gather in one buffer while a thread sends the one before.
#include <algorithm>

#include "base/interrupt.h"
#include "base/mutex.h"
#include "rpc/group/push_buffer.h"
#include "rpc/trainer/training_mode.h"
#include "rpc/wire/catching.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxQueuedBytes = 256 * kMiB;

class AsyncMode final : public PushPolicy {
 public:
  explicit AsyncMode(const Context& context) : PushPolicy(context) {}

  ~AsyncMode() override {
    {
      const MutexLock lock(mutex_);
      finished_ = true;
      changed_.notify_all();
    }
    sender_.join();
  }

  // Each wait here ends when a send does, within that call's timeout.
  Status Push(std::span<const WriteOp> ops) override {
    const auto queue_is_full = [&](const WriteOp& op) {
      return buffer_.PushesTo(op.variable) >= context_.options.queue_size;
    };
    MutexLock lock(mutex_);
    RETURN_IF_ERROR(WaitFor(changed_, lock, kLongestTimeout, [&] {
      return buffer_.empty() || (buffer_.bytes() + BytesOfPushes(ops) <= kMaxQueuedBytes &&
                                 std::ranges::none_of(ops, queue_is_full));
    }));
    RETURN_IF_ERROR(context_.member.failure());
    if (finished_) return NotRunning();
    changed_.notify_all();
    return buffer_.Add(ops);
  }

  Status Step() override { return OkStatus(); }

  Status Flush() override {
    MutexLock lock(mutex_);
    const uint64_t wanted = taken_ + (buffer_.empty() ? 0 : 1);
    RETURN_IF_ERROR(WaitFor(changed_, lock, kLongestTimeout, [&] { return sent_ >= wanted; }));
    return context_.member.failure();
  }

  Status Finish() override {
    {
      const MutexLock lock(mutex_);
      finished_ = true;
    }
    return Flush();
  }

 private:
  void SendUntilFinished() {
    MutexLock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return finished_ || !buffer_.empty(); });
      if (buffer_.empty()) return;
      const std::vector<HeldPush> pushes = buffer_.Take();
      ++taken_;
      changed_.notify_all();
      lock.unlock();
      Member& member = context_.member;
      const Status sent = Catching([&] { return member.Write(OpsOf(pushes)); });
      // The member keeps the error for the trainer's next call.
      member.Fail(WithContext(sent, "a push in the background failed")).IgnoreError();
      lock.lock();
      ++sent_;
      changed_.notify_all();
    }
  }

  Mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  PushBuffer buffer_;
  uint64_t taken_ = 0;
  uint64_t sent_ = 0;
  bool finished_ = false;
  std::thread sender_{[this] { SendUntilFinished(); }};
};

}  // namespace

std::unique_ptr<PushPolicy> NewAsyncMode(const PushPolicy::Context& context) {
  return std::make_unique<AsyncMode>(context);
}

}  // namespace sparsekv
