// What resizes and drains share on the client: they change the map through a server, and run one
// job on all primaries, which keeps any other resize or drain out.
#pragma once

#include "engine/job/job_session.h"
#include "rpc/client/cluster.h"

namespace sparsekv {

// The longest that a resize or a drain waits for new backups, or for other jobs to end.
inline constexpr std::chrono::hours kLongestRearrangement{6};

// Not thread-safe. The router must outlive it.
class Manager {
 public:
  explicit Manager(Router& router) : router_(router), map_(router.map()) {}

  const ClusterMap& map() const { return map_; }
  const Dialer& dial() const { return router_.dial(); }

  // Asks every server how it is. That also brings map() up to date, and has the servers read it.
  void Refresh();
  // These two go by the last Refresh.
  bool Answers(ServerId id) const { return reports_.contains(id) && reports_.at(id).ok(); }
  bool IsServing(uint32_t share) const;
  // The servers that answer, have no problem, and are not being drained.
  std::vector<ServerId> Available() const;

  // Has some server make the change in etcd, and then calls Refresh. After Unavailable, the change
  // may yet be made.
  Status Change(v1::ManageRequest request);
  // Like Refresh, but with etcd's own map. The servers may not know yet of one that has just
  // joined.
  Status ReadMap();
  // Calls ReadMap until this many servers are available, for a few seconds at most. That lets
  // servers that were started just before join.
  Status GatherServers(size_t wanted);
  // Fails unless the server's disk has room for this many bytes of rows.
  Status CheckRoom(ServerId id, uint64_t row_bytes) const;
  // Calls Refresh and `done` in turn, until that returns true or an error. It can be interrupted.
  Status Await(std::chrono::milliseconds timeout, std::string_view awaited,
               absl::FunctionRef<StatusOr<bool>()> done);

 private:
  StatusOr<v1::ManageReply> Ask(ServerId id, const v1::ManageRequest& request) const;

  Router& router_;
  ClusterMap map_;
  Reports reports_;
};

// A command of the job. See rpc/replica/resize_job.cc.
JobMessage ResizeCommand(std::string_view action, Json fields);
// Starts the job on every primary, and returns the bytes that all rows take. Throws on bad JSON, so
// call it inside CatchBadJson.
StatusOr<uint64_t> StartResizeJob(JobSession& session, std::string_view kind);

// Both may return Stale, and can then be repeated. They throw on bad JSON.
Status Resize(Cluster& cluster, const ViewPtr& view, const Client::ResizeOptions& options);
Status Drain(Cluster& cluster, const ViewPtr& view, std::string_view address);

}  // namespace sparsekv
