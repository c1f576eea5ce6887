// Runs jobs on one server. A save, a shrink or a change of the catalog can take longer than any
// call's deadline, so it runs as a job on a thread of its own. A JobSession drives the job through
// numbered phases, which docs/protocol.md lists.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <optional>
#include <thread>

#include "base/mutex.h"
#include "engine/log/retry_ledger.h"

namespace sparsekv {

// A phase's command, or its reply.
struct JobMessage {
  std::string json = "{}";
  std::string path;  // Not in the JSON, since a path need not be UTF-8.
  std::optional<std::string> attachment;
  std::optional<Receipt> receipt;  // Set in the reply to a phase that changed the store.
};

// A coordinator's request to one server. Sending it twice does no harm.
struct PhaseRequest {
  enum class Action : uint8_t {
    kRun,        // Delivers the command, if any, and waits briefly for the phase's reply.
    kKeepAlive,  // Only renews the lease: a job ends if it gets no request for too long.
    kEnd,        // Cancels the job if it is running, and forgets it. The command's `json` says why.
  };

  size_t server = 0;
  uint64_t job = 0;
  uint32_t phase = 0;
  Action action = Action::kRun;
  std::optional<JobMessage> command;
  std::string peer;  // The client's address. The server sets it.
};

// A job's lease, unless its client asks for a shorter one.
inline constexpr std::chrono::seconds kLongestLease{90};

struct PhaseReply {
  std::optional<JobMessage> message;  // Empty while the phase is still running.
  uint64_t rows_done = 0;
};

class Jobs;

// A running job, as the code on its own thread sees it.
class Job {
 public:
  Job(Jobs& owner, uint64_t id, std::string peer)
      : owner_(owner), id_(id), peer_(std::move(peer)) {}

  uint64_t id() const { return id_; }
  // The client's address, or empty if the client is in this process.
  const std::string& peer() const { return peer_; }
  // How long the job outlives its client's last request.
  void SetLease(std::chrono::milliseconds lease);
  // Waits for the current phase's command. The command stays valid until the job ends, but its
  // attachment only until Reply.
  StatusOr<const JobMessage*> NextCommand();
  // Like NextCommand, for a command that is only JSON.
  StatusOr<Json> NextJson();
  // Finishes the current phase.
  void Reply(JobMessage reply);
  // Adds `rows` to the count of rows done. Fails once the job is cancelled or its lease has
  // expired.
  Status Progress(uint64_t rows);

  // Refuses new jobs as Stale, and waits for the others to end. If they do not within `patience`,
  // it admits them again and returns false. Every job begins and ends on server 0, so there this
  // covers the whole cluster.
  bool ExcludeOthers(std::chrono::milliseconds patience);
  void AdmitOthers();

 private:
  friend class Jobs;
  void Cancel(Status why);
  Status CheckNotCancelled() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Jobs& owner_;
  const uint64_t id_;
  const std::string peer_;
  Mutex mutex_;
  std::condition_variable changed_;
  std::map<uint32_t, JobMessage> commands_ ABSL_GUARDED_BY(mutex_);
  std::vector<JobMessage> replies_ ABSL_GUARDED_BY(mutex_);
  std::optional<Status> outcome_ ABSL_GUARDED_BY(mutex_);
  uint64_t rows_done_ ABSL_GUARDED_BY(mutex_) = 0;
  Status cancelled_ ABSL_GUARDED_BY(mutex_);
  std::chrono::milliseconds lease_ ABSL_GUARDED_BY(mutex_) = kLongestLease;
  std::chrono::steady_clock::time_point last_request_at_ ABSL_GUARDED_BY(mutex_) =
      std::chrono::steady_clock::now();
};

// The jobs that are running on one server. Thread-safe. The destructor cancels the jobs and waits
// for them.
class Jobs {
 public:
  using Body = std::function<Status(Job&)>;

  explicit Jobs(Body body) : body_(std::move(body)) {}
  ~Jobs() { Stop(); }

  // A request with the command for phase 0 starts a new job.
  StatusOr<PhaseReply> RunPhase(PhaseRequest request);
  void Stop();

 private:
  friend class Job;

  struct Running {
    std::shared_ptr<Job> job;
    std::thread thread;
  };

  StatusOr<std::shared_ptr<Job>> FindOrStart(const PhaseRequest& request);
  // Removes the jobs that have finished, but whose coordinator never ended them.
  void ForgetAbandoned() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Body body_;
  Mutex mutex_;
  std::map<uint64_t, Running> running_ ABSL_GUARDED_BY(mutex_);
  uint64_t exclusive_job_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace sparsekv
