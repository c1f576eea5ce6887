// A trainer's threads meet at the end of each batch, and the last to come sends their sum.
#include "base/interrupt.h"
#include "base/mutex.h"
#include "rpc/group/push_buffer.h"
#include "rpc/trainer/training_mode.h"

namespace sparsekv {
namespace {

class SyncMode final : public PushPolicy {
 public:
  explicit SyncMode(const Context& context)
      : PushPolicy(context),
        sync_(context.options.mode == Communicator::Mode::kSync),
        threads_(context.options.threads) {}

  Status Push(std::span<const WriteOp> ops) override {
    const MutexLock lock(mutex_);
    return finished_ ? NotRunning() : buffer_.Add(ops);
  }

  Status Step() override {
    Lock lock(mutex_);
    if (finished_) return NotRunning();
    const uint64_t meeting = meetings_begun_ + 1;
    if (++arrived_ >= threads_) return Meet(lock);
    const Status met = WaitForThreads(lock, meeting);
    if (!met.ok()) {
      const size_t arrived = arrived_;
      const size_t threads = threads_;
      lock.unlock();
      return context_.member.Fail(
          WithContext(met, fmt::format("{} of {} threads reached the step", arrived, threads)));
    }
    if (meetings_begun_ < meeting) return context_.member.failure();
    RETURN_IF_ERROR(
        WaitFor(changed_, lock, kLongestTimeout, [&] { return meetings_ended_ >= meeting; }));
    return last_sound_meeting_ >= meeting ? OkStatus() : context_.member.failure();
  }

  Status FinishThread() override {
    Lock lock(mutex_);
    threads_ -= threads_ > 0 ? 1 : 0;
    return arrived_ != 0 && arrived_ >= threads_ ? Meet(lock) : OkStatus();
  }

  Status Flush() override {
    Lock lock(mutex_);
    return Drain(lock);
  }

  Status Settle() override { return sync_ ? OkStatus() : Flush(); }

  Status Finish() override {
    Lock lock(mutex_);
    finished_ = true;
    return arrived_ != 0 ? Meet(lock) : Drain(lock);
  }

 private:
  using Lock = MutexLock;

  // The other threads may be waiting for a server, so the timeout counts from the last advance of
  // any server's recovery.
  Status WaitForThreads(Lock& lock, uint64_t meeting) {
    const Member& member = context_.member;
    RecoveryDeadline deadline(member.timeout(), member.recovery_news());
    const auto met = [&] { return meetings_begun_ >= meeting || !member.failure().ok(); };
    while (!changed_.wait_for(lock, std::min(member.timeout(), kInterruptInterval), met)) {
      RETURN_IF_ERROR(CheckInterrupt());
      deadline.Update(member.recovery_news());
      if (RecoveryDeadline::Clock::now() < deadline.end()) continue;
      return absl::DeadlineExceededError(fmt::format(
          "gave up after {} s", std::chrono::duration<double>(member.timeout()).count()));
    }
    return OkStatus();
  }

  // The threads that have arrived go on waiting for the rest.
  Status Drain(Lock& lock) {
    RETURN_IF_ERROR(TakeTurn(lock));
    return buffer_.empty() ? context_.member.failure() : Send(lock);
  }

  Status Meet(Lock& lock) {
    arrived_ = 0;
    const uint64_t meeting = ++meetings_begun_;
    changed_.notify_all();
    Status status = TakeTurn(lock);
    status = status.ok() ? Send(lock) : context_.member.Fail(status);
    meetings_ended_ = std::max(meetings_ended_, meeting);
    if (status.ok()) last_sound_meeting_ = std::max(last_sound_meeting_, meeting);
    changed_.notify_all();
    return status;
  }

  // Every send ends within its own timeouts.
  Status TakeTurn(Lock& lock) {
    return WaitFor(changed_, lock, kLongestTimeout, [&] { return !sending_; });
  }

  Status Send(Lock& lock) {
    const std::vector<HeldPush> pushes = buffer_.Take();
    sending_ = true;
    lock.unlock();
    Member& member = context_.member;
    const Status status = sync_            ? member.Step(OpsOf(pushes))
                          : pushes.empty() ? OkStatus()
                                           : member.Fail(member.Write(OpsOf(pushes)));
    lock.lock();
    sending_ = false;
    changed_.notify_all();
    return status;
  }

  const bool sync_;
  Mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  PushBuffer buffer_;
  size_t threads_;
  size_t arrived_ = 0;
  uint64_t meetings_begun_ = 0;
  uint64_t meetings_ended_ = 0;
  uint64_t last_sound_meeting_ = 0;
  bool sending_ = false;
  bool finished_ = false;
};

}  // namespace

std::unique_ptr<PushPolicy> NewSyncMode(const PushPolicy::Context& context) {
  return std::make_unique<SyncMode>(context);
}

}  // namespace sparsekv
