// The sync and half_async modes. A trainer's threads meet in Step, and the last to arrive sends the
// sum of their pushes: as a step with all trainers in sync, and as an ordinary write in half_async.
#include "base/interrupt.h"
#include "base/mutex.h"
#include "rpc/group/push_buffer.h"
#include "rpc/trainer/training_mode.h"

namespace sparsekv {
namespace {

class SyncMode final : public TrainingMode {
 public:
  explicit SyncMode(const Context& context)
      : TrainingMode(context),
        sync_(context.options.mode == Communicator::Mode::kSync),
        threads_(context.options.threads) {}

  Status Push(std::span<const WriteOp> ops) override {
    const MutexLock lock(mutex_);
    return finished_ ? NotRunning() : buffer_.Add(ops);
  }

  Status Step() override {
    MutexLock lock(mutex_);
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
    const auto ended = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return meetings_ended_ >= meeting;
    };
    RETURN_IF_ERROR(WaitFor(changed_, lock, kLongestTimeout, ended));
    return last_successful_meeting_ >= meeting ? OkStatus() : context_.member.failure();
  }

  Status FinishThread() override {
    MutexLock lock(mutex_);
    threads_ -= threads_ > 0 ? 1 : 0;
    return arrived_ != 0 && arrived_ >= threads_ ? Meet(lock) : OkStatus();
  }

  Status Flush() override {
    MutexLock lock(mutex_);
    return Drain(lock);
  }

  Status BeforeDirectCall() override { return sync_ ? OkStatus() : Flush(); }

  Status Finish() override {
    MutexLock lock(mutex_);
    finished_ = true;
    return arrived_ != 0 ? Meet(lock) : Drain(lock);
  }

 private:
  // Waits until all threads have reached this meeting, or the group has failed. The other threads
  // may be waiting for a recovering server, so the timeout restarts whenever a recovery makes
  // progress.
  Status WaitForThreads(MutexLock& lock, uint64_t meeting) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Member& member = context_.member;
    RecoveryDeadline deadline(member.timeout(), member.recovery_news());
    const auto met = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return meetings_begun_ >= meeting || !member.failure().ok();
    };
    while (!changed_.wait_for(lock, std::min(member.timeout(), kInterruptInterval), met)) {
      RETURN_IF_ERROR(CheckInterrupt());
      deadline.Update(member.recovery_news());
      if (RecoveryDeadline::Clock::now() < deadline.end()) continue;
      return absl::DeadlineExceededError(fmt::format(
          "gave up after {} s", std::chrono::duration<double>(member.timeout()).count()));
    }
    return OkStatus();
  }

  // Sends the buffered pushes without ending the meeting: threads that are in Step keep waiting.
  Status Drain(MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    RETURN_IF_ERROR(WaitUntilNotSending(lock));
    return buffer_.empty() ? context_.member.failure() : Send(lock);
  }

  // Ends the current meeting: sends the pushes, and then releases the threads that wait in Step.
  Status Meet(MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    arrived_ = 0;
    const uint64_t meeting = ++meetings_begun_;
    changed_.notify_all();
    Status status = WaitUntilNotSending(lock);
    status = status.ok() ? Send(lock) : context_.member.Fail(status);
    meetings_ended_ = std::max(meetings_ended_, meeting);
    if (status.ok()) last_successful_meeting_ = std::max(last_successful_meeting_, meeting);
    changed_.notify_all();
    return status;
  }

  // This needs no timeout of its own, since the send in progress has one.
  Status WaitUntilNotSending(MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return WaitFor(changed_, lock, kLongestTimeout,
                   [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !sending_; });
  }

  // Releases the lock during the send. Clang cannot follow that through the `lock` parameter, so it
  // checks only the callers.
  Status Send(MutexLock& lock)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    PushBuffer taken = std::exchange(buffer_, {});
    sending_ = true;
    lock.unlock();
    const std::vector<HeldPush> pushes = taken.Take();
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
  Mutex mutex_;
  std::condition_variable changed_;
  PushBuffer buffer_ ABSL_GUARDED_BY(mutex_);
  size_t threads_ ABSL_GUARDED_BY(mutex_);      // The threads that have not called FinishThread.
  size_t arrived_ ABSL_GUARDED_BY(mutex_) = 0;  // The threads in Step for the next meeting.
  uint64_t meetings_begun_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t meetings_ended_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t last_successful_meeting_ ABSL_GUARDED_BY(mutex_) = 0;
  bool sending_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::unique_ptr<TrainingMode> NewSyncMode(const TrainingMode::Context& context) {
  return std::make_unique<SyncMode>(context);
}

}  // namespace sparsekv
