// Saves, loads and rewrites outlast any deadline and involve every server. Each runs as a job on a
// thread of its own, in numbered steps that a Coordinator drives. docs/protocol.md lists the steps.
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

struct JobMessage {
  std::string json = "{}";
  std::string path;  // Apart from the JSON, since it need not be UTF-8.
  std::optional<std::string> attachment;
  std::optional<Receipt> receipt;  // In the reply to a step that changed the store.
};

// Safe to repeat.
struct PhaseRequest {
  enum class Action : uint8_t {
    kRun,        // Gives the step its command, if there is one, and waits a moment for its reply.
    kKeepAlive,  // Only renews the job's lease.
    kEnd,        // Cancels the job if it is running, and forgets it.
  };

  uint64_t job = 0;
  uint32_t phase = 0;
  Action action = Action::kRun;
  std::optional<JobMessage> command;
};

struct PhaseReply {
  std::optional<JobMessage> message;  // Empty while the step runs.
  uint64_t rows_done = 0;
};

// The side of a job that its thread sees.
class Job {
 public:
  explicit Job(uint64_t id) : id_(id) {}

  uint64_t id() const { return id_; }
  // Commands and replies each go in order. The command stays valid until the job ends, and its
  // attachment until the reply.
  StatusOr<const JobMessage*> NextCommand();
  void Reply(JobMessage reply);
  // Fails once the job is cancelled, or its coordinator has gone silent.
  Status Progress(uint64_t rows);

 private:
  friend class Jobs;
  Status CheckWanted() const;

  const uint64_t id_;
  Mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::map<uint32_t, JobMessage> commands_;
  std::vector<JobMessage> replies_;
  std::optional<Status> outcome_;
  uint64_t rows_done_ = 0;
  bool cancelled_ = false;
  std::chrono::steady_clock::time_point heard_ = std::chrono::steady_clock::now();
};

// Thread-safe. The destructor cancels the jobs and waits for them.
class Jobs {
 public:
  using Body = std::function<Status(Job&)>;

  explicit Jobs(Body body) : body_(std::move(body)) {}
  ~Jobs() { Stop(); }

  // The command of step 0 starts a job.
  StatusOr<PhaseReply> RunPhase(PhaseRequest request);
  void Stop();

 private:
  struct Running {
    std::shared_ptr<Job> job;
    std::thread thread;
  };

  StatusOr<std::shared_ptr<Job>> FindOrStart(const PhaseRequest& request);
  void ForgetAbandoned();
  static void End(Running running);

  const Body body_;
  Mutex mutex_;  // Guards the rest.
  std::map<uint64_t, Running> running_;
  bool stopped_ = false;
};

}  // namespace sparsekv
