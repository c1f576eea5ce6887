#include "engine/job/jobs.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxJobs = 64;
// Large, because a load that uploads its save takes one phase for each file.
constexpr uint32_t kMaxPhases = 1 << 20;
constexpr std::chrono::milliseconds kReplyWait{200};
constexpr std::chrono::seconds kLease{90};

}  // namespace

Status Job::CheckNotCancelled() const {
  if (cancelled_) return Aborted("it was cancelled, or the store is closing");
  if (Clock::now() > last_request_at_ + kLease)
    return Aborted("its client was silent for {} s", kLease.count());
  return OkStatus();
}

StatusOr<const JobMessage*> Job::NextCommand() {
  MutexLock lock(mutex_);
  for (;;) {
    RETURN_IF_ERROR(CheckNotCancelled());
    if (const auto found = commands_.find(replies_.size()); found != commands_.end())
      return &found->second;
    changed_.wait_until(lock, last_request_at_ + kLease);
  }
}

void Job::Reply(JobMessage reply) {
  const MutexLock lock(mutex_);
  if (const auto answered = commands_.find(replies_.size()); answered != commands_.end())
    answered->second.attachment.reset();
  replies_.push_back(std::move(reply));
  changed_.notify_all();
}

Status Job::Progress(uint64_t rows) {
  const MutexLock lock(mutex_);
  rows_done_ += rows;
  return CheckNotCancelled();
}

void Jobs::ForgetAbandoned() {
  for (auto entry = running_.begin(); entry != running_.end();) {
    Job& job = *entry->second.job;
    MutexLock lock(job.mutex_);
    const bool abandoned = job.outcome_ && !job.CheckNotCancelled().ok();
    lock.unlock();
    if (abandoned) entry->second.thread.join();
    entry = abandoned ? running_.erase(entry) : std::next(entry);
  }
}

StatusOr<std::shared_ptr<Job>> Jobs::FindOrStart(const PhaseRequest& request) {
  const MutexLock lock(mutex_);
  if (const auto found = running_.find(request.job); found != running_.end())
    return found->second.job;
  if (stopped_ || request.phase != 0 || !request.command) {
    return Aborted(
        "the save or load is no longer running; the server may have restarted or be stopping");
  }
  ForgetAbandoned();
  if (running_.size() >= kMaxJobs)
    return ResourceExhausted("{} saves and loads are already running", kMaxJobs);

  const auto job = std::make_shared<Job>(request.job);
  running_[request.job] = {job, std::thread([this, job] {
                             const Status outcome = CatchBadJson([&] { return body_(*job); });
                             const MutexLock job_lock(job->mutex_);
                             job->outcome_ = outcome;
                             job->changed_.notify_all();
                           })};
  return job;
}

StatusOr<PhaseReply> Jobs::RunPhase(PhaseRequest request) {
  if (request.phase >= kMaxPhases) return InvalidArgument("no job has a phase {}", request.phase);
  if (request.action == PhaseRequest::Action::kEnd) {
    MutexLock lock(mutex_);
    auto node = running_.extract(request.job);
    lock.unlock();
    if (node) End(std::move(node.mapped()));
    return PhaseReply();
  }

  ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, FindOrStart(request));
  MutexLock lock(job->mutex_);
  job->last_request_at_ = Clock::now();
  if (request.command && request.phase == job->replies_.size())
    job->commands_.try_emplace(request.phase, std::move(*request.command));
  job->changed_.notify_all();
  if (request.action == PhaseRequest::Action::kKeepAlive)
    return PhaseReply{.rows_done = job->rows_done_};

  const auto replied = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(job->mutex_) {
    return job->replies_.size() > request.phase;
  };
  job->changed_.wait_for(lock, kReplyWait, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(job->mutex_) {
    return replied() || job->outcome_;
  });
  if (replied()) return PhaseReply{job->replies_[request.phase], job->rows_done_};
  if (!job->outcome_) return PhaseReply{.rows_done = job->rows_done_};
  RETURN_IF_ERROR(*job->outcome_);
  return InvalidArgument("the job has no phase {}", request.phase);
}

void Jobs::End(Running running) {
  {
    const MutexLock lock(running.job->mutex_);
    running.job->cancelled_ = true;
    running.job->changed_.notify_all();
  }
  running.thread.join();
}

void Jobs::Stop() {
  MutexLock lock(mutex_);
  stopped_ = true;
  std::map<uint64_t, Running> running = std::exchange(running_, {});
  lock.unlock();
  for (auto& [id, entry] : running) End(std::move(entry));
}

}  // namespace sparsekv
