#include "engine/job/jobs.h"

#include <nlohmann/json.hpp>

#include "engine/request/requests.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;

// Every trainer of a large job may create its variables at the same moment.
constexpr size_t kMaxJobs = 2048;
// Large, because a load that uploads its save takes one phase for each file.
constexpr uint32_t kMaxPhases = 1 << 20;
constexpr std::chrono::milliseconds kReplyWait{200};

}  // namespace

Status Job::CheckNotCancelled() const {
  RETURN_IF_ERROR(cancelled_);
  if (Clock::now() <= last_request_at_ + lease_) return OkStatus();
  return Stale("its client was silent for {} s", std::chrono::duration<double>(lease_).count());
}

void Job::Cancel(Status why) {
  const MutexLock lock(mutex_);
  cancelled_ = std::move(why);
  changed_.notify_all();
}

void Job::SetLease(std::chrono::milliseconds lease) {
  const MutexLock lock(mutex_);
  lease_ = std::clamp<std::chrono::milliseconds>(lease, {}, kLongestLease);
}

StatusOr<const JobMessage*> Job::NextCommand() {
  MutexLock lock(mutex_);
  for (;;) {
    RETURN_IF_ERROR(CheckNotCancelled());
    if (const auto found = commands_.find(replies_.size()); found != commands_.end())
      return &found->second;
    changed_.wait_until(lock, last_request_at_ + lease_);
  }
}

StatusOr<Json> Job::NextJson() {
  ASSIGN_OR_RETURN(const JobMessage* command, NextCommand());
  return ParseJson(command->json);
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

bool Job::ExcludeOthers(std::chrono::milliseconds patience) {
  for (const auto deadline = Clock::now() + patience; Clock::now() < deadline;) {
    MutexLock lock(owner_.mutex_);
    owner_.exclusive_job_ = id_;
    owner_.ForgetAbandoned();
    if (owner_.running_.size() == 1) return true;
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  AdmitOthers();
  return false;
}

void Job::AdmitOthers() {
  const MutexLock lock(owner_.mutex_);
  if (owner_.exclusive_job_ == id_) owner_.exclusive_job_ = 0;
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
  if (stopped_ || request.phase != 0 || !request.command)
    return Stale("the job is no longer running; the server may have restarted or be stopping");
  if (exclusive_job_ != 0) return Stale("the cluster is switching to other servers");
  ForgetAbandoned();
  if (running_.size() >= kMaxJobs)
    return ResourceExhausted("{} saves, shrinks and changes are already running", kMaxJobs);

  const auto job = std::make_shared<Job>(*this, request.job, request.peer);
  running_[request.job] = {job, std::thread([this, job] {
                             const Status outcome = CatchBadJson([&] { return body_(*job); });
                             job->AdmitOthers();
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
    if (node) {
      const std::string why = request.command ? request.command->json : "";
      node.mapped().job->Cancel(Stale("its client ended it: {}", why));
      node.mapped().thread.join();
    }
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

void Jobs::Stop() {
  MutexLock lock(mutex_);
  stopped_ = true;
  std::map<uint64_t, Running> running = std::exchange(running_, {});
  lock.unlock();
  // Cancel them all first, since one job may be waiting for another.
  for (auto& [id, entry] : running) entry.job->Cancel(Stale("the server is stopping"));
  for (auto& [id, entry] : running) entry.thread.join();
}

}  // namespace sparsekv
