// The client's side of a drain. A spare first joins the server's share, if there is one. The
// share's other copies then go on without the server, as they would after its failure.
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/interrupt.h"
#include "base/logging.h"
#include "rpc/client/manager.h"

namespace sparsekv {
namespace {

using Stage = ClusterMap::Drain;

StatusOr<ServerId> FindServer(const ClusterMap& map, std::string_view address) {
  std::vector<std::string_view> addresses;
  for (const auto& [id, server] : map.servers) {
    if (server.replaced) continue;
    if (server.address == address) return id;
    addresses.push_back(server.address);
  }
  return NotFound("the cluster has no server at {}; it has {}", Quoted(address),
                  fmt::join(addresses, ", "));
}

Status SetStage(Manager& manager, ServerId id, Stage stage) {
  v1::ManageRequest request;
  request.mutable_drain()->set_server(id);
  request.mutable_drain()->set_stage(static_cast<uint32_t>(stage));
  return manager.Change(request);
}

// Whether the server's share has as many other copies in sync as it can get.
StatusOr<bool> IsReplaced(const Manager& manager, ServerId id, bool is_last_look) {
  const ClusterMap& map = manager.map();
  const std::optional<uint32_t> index = map.ShareOf(id);
  if (!index) return true;
  const ClusterMap::Share& share = map.shares[*index];
  const std::vector<ServerId> available = manager.Available();
  // The map drops a copy that has failed, so one that has missed a survey still counts.
  const size_t others = map.Staying(share.in_sync).size();
  const auto is_spare = [&](ServerId each) { return !map.ShareOf(each); };
  if (others >= map.copies) return true;
  if (!map.Staying(share.syncing).empty() || std::ranges::any_of(available, is_spare)) return false;
  if (others == 0) {
    return FailedPrecondition(
        "it has the only copy of share {}, and there is no spare to take that; start one", *index);
  }
  if (is_last_look) {
    LogMessage(LogLevel::kWarning,
               fmt::format("there is no spare, so share {} goes on with {} of its {} copies",
                           *index, others, map.copies));
  }
  return true;
}

Status HandOver(Manager& manager, JobSession& session, ServerId id,
                std::chrono::milliseconds timeout) {
  RETURN_IF_ERROR(SetStage(manager, id, Stage::kWanted));
  // A new primary would cut a save or a shrink short, so none may be running.
  const auto is_ready = [&]() -> StatusOr<bool> {
    ASSIGN_OR_RETURN(const bool replaced, IsReplaced(manager, id, /*is_last_look=*/false));
    if (!replaced) return false;
    ASSIGN_OR_RETURN(const auto alone, session.RunOnFirst(ResizeCommand("exclude", {})));
    return Parse(alone[0]).get<bool>() ? IsReplaced(manager, id, /*is_last_look=*/true) : false;
  };
  RETURN_IF_ERROR(
      manager.Await(kLongestRearrangement, "a spare to catch up, and for saves to end", is_ready));
  const std::optional<uint32_t> share = manager.map().ShareOf(id);
  if (manager.map().shares[0].primary == id)
    RETURN_IF_ERROR(session.RunOnFirst(ResizeCommand("log_mail", {})).status());
  RETURN_IF_ERROR(SetStage(manager, id, Stage::kDue));
  return manager.Await(timeout, "another copy to take over", [&] {
    return !manager.map().ShareOf(id) &&
           (!share || *share >= manager.map().shares.size() || manager.IsServing(*share));
  });
}

}  // namespace

Status Drain(Cluster& cluster, const ViewPtr& view, std::string_view address) {
  Manager manager(*cluster.router());
  RETURN_IF_ERROR(manager.ReadMap());
  ASSIGN_OR_RETURN(const ServerId id, FindServer(manager.map(), address));
  if (manager.map().copies == 1 && manager.map().ShareOf(id))
    RETURN_IF_ERROR(manager.GatherServers(cluster.count() + 1));
  JobSession session(cluster, view);
  RETURN_IF_ERROR(StartResizeJob(session, "drain").status());
  const Status status = session.EndWith(HandOver(manager, session, id, cluster.timeout()));
  if (!status.ok() && manager.map().ShareOf(id)) SetStage(manager, id, Stage::kNone).IgnoreError();
  return IsStale(status) ? status : WithContext(status, fmt::format("cannot drain {}", address));
}

}  // namespace sparsekv
