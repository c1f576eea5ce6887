// The async mode. Pushes are summed in a buffer, while a background thread sends the previous
// buffer.
#include <algorithm>

#include "base/interrupt.h"
#include "base/mutex.h"
#include "rpc/group/push_buffer.h"
#include "rpc/trainer/training_mode.h"
#include "rpc/wire/catching.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxQueuedBytes = 256 * kMiB;

class AsyncMode final : public TrainingMode {
 public:
  explicit AsyncMode(const Context& context) : TrainingMode(context) {}

  ~AsyncMode() override {
    {
      const MutexLock lock(mutex_);
      finished_ = true;
      changed_.notify_all();
    }
    sender_.join();
  }

  // The waits in Push and Flush need no timeout of their own. They last until a send ends, and
  // sends have a timeout.
  Status Push(std::span<const WriteOp> ops) override {
    const auto queue_is_full = [&](const WriteOp& op) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return buffer_.PushesTo(op.variable) >= context_.options.queue_size;
    };
    const auto has_room = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return buffer_.empty() || (buffer_.bytes() + BytesOfPushes(ops) <= kMaxQueuedBytes &&
                                 std::ranges::none_of(ops, queue_is_full));
    };
    MutexLock lock(mutex_);
    RETURN_IF_ERROR(WaitFor(changed_, lock, kLongestTimeout, has_room));
    RETURN_IF_ERROR(context_.member.failure());
    if (finished_) return NotRunning();
    changed_.notify_all();
    return buffer_.Add(ops);
  }

  Status Step() override { return OkStatus(); }

  Status Flush() override {
    MutexLock lock(mutex_);
    const uint64_t wanted = taken_ + (buffer_.empty() ? 0 : 1);
    const auto all_sent = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return sent_ >= wanted; };
    RETURN_IF_ERROR(WaitFor(changed_, lock, kLongestTimeout, all_sent));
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
      changed_.wait(lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        return finished_ || !buffer_.empty();
      });
      if (buffer_.empty()) return;
      PushBuffer taken = std::exchange(buffer_, {});
      ++taken_;
      changed_.notify_all();
      lock.unlock();
      Member& member = context_.member;
      const Status sent = Catching([&] { return member.Write(OpsOf(taken.Take())); });
      // The member keeps the error for the trainer's next call.
      member.Fail(WithContext(sent, "a push in the background failed")).IgnoreError();
      lock.lock();
      ++sent_;
      changed_.notify_all();
    }
  }

  Mutex mutex_;
  std::condition_variable changed_;
  PushBuffer buffer_ ABSL_GUARDED_BY(mutex_);
  uint64_t taken_ ABSL_GUARDED_BY(mutex_) = 0;  // Buffers that the sender has begun to send.
  uint64_t sent_ ABSL_GUARDED_BY(mutex_) = 0;   // Buffers whose send has ended, well or not.
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread sender_{[this] { SendUntilFinished(); }};
};

}  // namespace

std::unique_ptr<TrainingMode> NewAsyncMode(const TrainingMode::Context& context) {
  return std::make_unique<AsyncMode>(context);
}

}  // namespace sparsekv
