#include "rpc/client/cluster_status.h"

#include <algorithm>
#include <future>
#include <set>

#include "engine/job/settle.h"
#include "rpc/client/cluster.h"
#include "rpc/wire/addresses.h"

namespace sparsekv {
namespace {

struct Greeting {
  v1::HelloReply hello;
  Standing standing;
};

StatusOr<Greeting> Greet(Connection& server, std::chrono::milliseconds timeout) {
  v1::HelloRequest request;
  request.mutable_locate();
  Greeting greeting;
  Call call = HelloCall(server, request, greeting.hello);
  RETURN_IF_ERROR(RunCalls({&call, 1}, timeout, IfRecovering::kFail));
  if (!greeting.hello.map().empty()) return greeting;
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

ServerStatus StatusIn(const ClusterMap& map, ServerId id, const StatusOr<ServerReport>& report) {
  const ClusterMap::Server& server = map.servers.at(id);
  ServerStatus status{server.address, map.ShareOf(id),
                      WithContext(report.status(), "server " + server.address), ServerRole::kDown,
                      server.zone};
  if (!server.dropped.empty()) status.note = "dropped, since " + server.dropped;
  if (!report.ok()) return status;
  if (!report->problem.empty()) status.note = report->problem;
  status.role = ServerRole::kSpare;
  if (!status.index) return status;
  const ClusterMap::Share& share = map.shares[*status.index];
  if (share.stand_in == id) {
    status.note = "stands in for the share, until load_all or accept_loss";
  } else if (share.primary == id && report->stage == ServerReport::Stage::kServing) {
    status.role = ServerRole::kPrimary;
  } else if (Contains(share.in_sync, id) && report->intact &&
             report->stage == ServerReport::Stage::kOpen) {
    status.role = ServerRole::kBackup;
  } else {
    status.role = ServerRole::kSyncing;
  }
  return status;
}

// Notes the copies that could be lost together with another of their share.
void NoteNeighbours(std::vector<ServerStatus>& servers) {
  std::set<std::pair<uint32_t, std::string>> hosts;
  for (ServerStatus& server : servers) {
    if (!server.index || server.role == ServerRole::kDown) continue;
    if (!hosts.emplace(*server.index, HostOf(server.address)).second && server.note.empty())
      server.note = "on the same host as another copy";
  }
}

StatusOr<ClusterStatus> StatusUnderEtcd(const std::string& address, std::string_view first_map,
                                        const Client::Options& options) {
  ASSIGN_OR_RETURN(ClusterMap map, ClusterMap::Decode(first_map));
  ASSIGN_OR_RETURN(const Dialer dial, DialerFor(options));
  const Reports reports = Survey(map, dial, options.timeout);
  ClusterStatus status{map.name, map.epoch, static_cast<uint32_t>(map.shares.size()), map.copies};
  std::vector<uint32_t> copies(status.count);
  std::vector<bool> has_primary(status.count);
  for (const auto& [id, entry] : map.servers) {
    const ServerStatus& server = status.servers.emplace_back(StatusIn(map, id, reports.at(id)));
    if (server.role == ServerRole::kPrimary) has_primary[*server.index] = true;
    if (server.role <= ServerRole::kBackup) ++copies[*server.index];
  }
  std::ranges::sort(status.servers, {}, [](const ServerStatus& server) {
    return std::tuple(server.index.value_or(UINT32_MAX), server.role, server.address);
  });
  NoteNeighbours(status.servers);
  status.has_all_copies = std::ranges::min(copies) >= map.copies;
  for (uint32_t index = 0; index < status.count; ++index) {
    if (!has_primary[index]) status.problem.Update(Unavailable("{}", map.DescribeOutage(index)));
  }
  if (status.healthy()) status.problem = FindProblem(address, options);
  return status;
}

}  // namespace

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
    if (const std::string& map = greeting->hello.map(); !map.empty())
      return StatusUnderEtcd(connections[i]->address(), map, options);
    status.servers.back().role = ServerRole::kPrimary;
    status.servers.back().index = greeting->hello.server_index();
    status.count = std::max(status.count, greeting->hello.server_count());
    if (const ClusterRecord& record = greeting->standing.cluster(); record.epoch > status.epoch) {
      status.cluster = Hex(record.id);
      status.epoch = record.epoch;
    }
  }
  if (status.count == 0) return status.servers[0].answer;
  status.has_all_copies =
      std::ranges::count(status.servers, ServerRole::kDown, &ServerStatus::role) == 0;
  if (status.healthy()) status.problem = FindProblem(addresses, options);
  if (status.count == status.servers.size()) InferIndexes(status.servers);
  std::ranges::sort(status.servers, {}, [](const ServerStatus& server) {
    return std::pair(server.index.value_or(UINT32_MAX), server.address);
  });
  return status;
}

}  // namespace sparsekv
