// The client's side of one job, which it runs on the servers phase by phase.
#pragma once

#include "base/hash.h"
#include "base/threads.h"
#include "engine/job/participants.h"

namespace sparsekv {

// Not thread-safe. It renews the job's leases in the background, and the destructor ends the job.
class JobSession {
 public:
  using Replies = std::vector<JobMessage>;
  // By server index. A server without a command takes no part in the phase.
  using Commands = std::map<size_t, JobMessage>;

  JobSession(Participants& servers, ViewPtr view, ProgressCallback progress = nullptr);
  JobSession(const JobSession&) = delete;
  JobSession& operator=(const JobSession&) = delete;
  ~JobSession();

  uint64_t id() const { return id_; }
  size_t count() const { return servers_.count(); }
  const View& view() const { return *view_; }

  // Starts the job on server 0, and then on the others. So whatever the first phase waits for, two
  // jobs get it in the same order on every server.
  StatusOr<Replies> Start(Json request, const std::string& path = "");
  StatusOr<Replies> StartOn(size_t server, Json request);

  // Each runs the next phase, and returns the replies in the order of the servers.
  StatusOr<Replies> Run(Commands commands);
  StatusOr<Replies> RunOnAll(const JobMessage& command) { return Run(For(0, count(), command)); }
  StatusOr<Replies> RunOnFirst(const JobMessage& command) { return Run(For(0, 1, command)); }
  StatusOr<Replies> RunOnOthers(const JobMessage& command) { return Run(For(1, count(), command)); }

  // From now on the caller cannot cancel the job, by its callback or by an interrupt.
  void PassPointOfNoReturn() { cancellable_ = false; }
  // Tells the servers why the job ends, for their logs. Returns `outcome`.
  Status EndWith(Status outcome);

 private:
  static Commands For(size_t begin, size_t end, const JobMessage& command);
  JobMessage FirstCommand(Json request, const std::string& path) const;
  StatusOr<Replies> Poll(Commands commands);
  // Sends a request that needs no answer to those of these servers that the job has reached.
  void Tell(size_t begin, size_t end, PhaseRequest::Action action,
            const std::optional<JobMessage>& why);

  Participants& servers_;
  const ViewPtr view_;
  const ProgressCallback progress_;
  const uint64_t id_ = RandomId();
  bool cancellable_ = true;
  std::string why_ended_ = "it had no more use for it";
  std::vector<uint64_t> rows_done_;
  // Each server's next phase. The thread that renews the leases reads them too.
  std::vector<std::atomic<uint32_t>> phases_;
  std::optional<Periodic> lease_renewer_;
};

// Parses a reply. Throws on bad JSON, so call it inside CatchBadJson.
Json Parse(const JobMessage& reply);

}  // namespace sparsekv
