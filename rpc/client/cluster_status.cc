#include "rpc/client/cluster_status.h"

#include <algorithm>
#include <future>
#include <set>

#include "engine/job/settle.h"
#include "rpc/client/cluster.h"

namespace sparsekv {
namespace {

struct Greeting {
  v1::HelloReply hello;
  Standing standing;
};

StatusOr<Greeting> Greet(Connection& server, std::chrono::milliseconds timeout) {
  const v1::HelloRequest request;
  Greeting greeting;
  Call call = HelloCall(server, request, greeting.hello);
  RETURN_IF_ERROR(RunCalls({&call, 1}, timeout, IfRecovering::kFail));
  ASSIGN_OR_RETURN(greeting.standing, ParseStanding(greeting.hello.standing()));
  return greeting;
}

// Gives an index to the servers that are down, if there is only one of them, or if the others are
// listed in the order of their indexes.
void InferIndexes(std::vector<ServerStatus>& servers) {
  std::set<uint32_t> free;
  for (uint32_t i = 0; i < servers.size(); ++i) free.insert(i);
  bool in_order = true;
  for (uint32_t i = 0; i < servers.size(); ++i) {
    const std::optional<uint32_t> index = servers[i].index;
    if (index) free.erase(*index);
    in_order &= index.value_or(i) == i;
  }
  if (free.size() != 1 && !in_order) return;
  for (ServerStatus& server : servers) {
    if (!server.index && !free.empty()) server.index = free.extract(free.begin()).value();
  }
}

// Returns the error that a new client's calls would get.
Status FindProblem(std::string_view addresses, const Client::Options& options) {
  ASSIGN_OR_RETURN(const auto cluster, Cluster::Connect(addresses, options));
  const StatusOr<ViewPtr> view = Settle(*cluster, /*known=*/nullptr);
  // Clients wait for a slow change, and get no error.
  if (IsStale(view.status())) return OkStatus();
  return view.ok() ? (*view)->loss : view.status();
}

}  // namespace

bool ClusterStatus::healthy() const {
  return problem.ok() && std::ranges::all_of(servers, [](const ServerStatus& server) {
           return server.answer.ok();
         });
}

StatusOr<ClusterStatus> FindClusterStatus(std::string_view addresses,
                                          const Client::Options& options) {
  ASSIGN_OR_RETURN(const Connections connections, OpenConnections(addresses, options));
  std::vector<std::future<StatusOr<Greeting>>> greetings;
  for (const auto& server : connections)
    greetings.push_back(std::async(std::launch::async, Greet, std::ref(*server), options.timeout));

  ClusterStatus status;
  for (size_t i = 0; i < connections.size(); ++i) {
    const StatusOr<Greeting> greeting = greetings[i].get();
    status.servers.push_back({connections[i]->address(), std::nullopt, greeting.status()});
    if (!greeting.ok()) continue;
    status.servers.back().index = greeting->hello.server_index();
    status.count = std::max(status.count, greeting->hello.server_count());
    if (const ClusterRecord& record = greeting->standing.cluster(); record.epoch > status.epoch) {
      status.id = record.id;
      status.epoch = record.epoch;
    }
  }
  if (status.count == 0) return status.servers[0].answer;
  if (status.healthy()) status.problem = FindProblem(addresses, options);
  if (status.count == status.servers.size()) InferIndexes(status.servers);
  std::ranges::sort(status.servers, {}, [](const ServerStatus& server) {
    return std::pair(server.index.value_or(UINT32_MAX), server.address);
  });
  return status;
}

}  // namespace sparsekv
