// One program for all of a job's servers and trainers, which learn their roles from the
// environment. docs/clusters.md lists the variables. Link sparsekv::rpc.
#pragma once

#include <iosfwd>

#include "sparsekv/client.h"
#include "sparsekv/communicator.h"
#include "sparsekv/server.h"

namespace sparsekv {

// What this process is in its job.
struct Role {
  bool is_server = false;
  uint32_t index = 0;  // Among the servers, or among the workers.
  uint32_t workers = 1;
  std::vector<std::string> servers;
  // Whether the servers run this program too, and not `sparsekv serve`.
  bool servers_take_part = false;
  std::string job;
  std::string attempt;  // torchrun's restart count. Empty if the workers' counts may differ.
  std::string token;

  // If none of the variables is set, this process is the only worker.
  static absl::StatusOr<Role> FromEnvironment();

  bool is_first_worker() const { return !is_server && index == 0; }
  // The job name for the workers' groups. It changes when torchrun restarts the workers, so that
  // old and new workers never share a group.
  std::string workers_job() const { return attempt.empty() ? job : job + "#" + attempt; }
  // This worker's contiguous share of the files. If they do not divide evenly, the first workers
  // get one more each.
  std::vector<std::string> FileShard(std::span<const std::string> files) const;
  void PrintOnRank(std::ostream& out, std::string_view message, uint32_t rank) const;
};

// Starts and stops this process's server or worker. Thread-safe.
class Fleet {
 public:
  enum class World : uint8_t { kWorkers, kServers, kAll };

  // The role's token is the default for `client`, and for InitServer.
  static std::unique_ptr<Fleet> Init(Role role, Client::Options client);
  // Calls Stop.
  virtual ~Fleet() = default;

  // Opens this server's share of the store, and serves it on its port. An empty `listen` means the
  // role's address.
  virtual absl::Status InitServer(LargeScaleKV::Options store, Server::Options server) = 0;
  // Returns once every worker has stopped. It returns an error if the workers fail and are not
  // restarted within their timeout.
  virtual absl::Status RunServer() = 0;

  // Returns a communicator that has started. Without servers, the only worker gets a store in
  // memory.
  virtual absl::StatusOr<std::shared_ptr<Communicator>> InitWorker(
      Communicator::Options options) = 0;
  // Every worker must call these. The workers flush and wait for each other, and then the first
  // worker loads or saves for all. A kSync communicator is stopped meanwhile, and then restarted.
  virtual absl::Status InitModel(const std::string& directory) = 0;
  virtual absl::Status SaveModel(const std::string& directory, const SaveOptions& options) = 0;

  // For barriers, reductions and gathers. In kAll, the servers' ranks follow the workers'.
  virtual absl::StatusOr<std::shared_ptr<Group>> Members(World world) = 0;

  // A worker flushes and leaves. A server closes its store.
  virtual absl::Status Stop() = 0;
  // Like Stop, but gives the other processes an error with this reason.
  virtual void Abort(std::string_view reason) = 0;
};

}  // namespace sparsekv
