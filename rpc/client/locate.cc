#include "rpc/client/locate.h"

#include "base/threads.h"

namespace sparsekv {
namespace {

constexpr size_t kMostCallsAtOnce = 64;

}  // namespace

StatusOr<Located> Locate(Connection& server, const ClusterMap& known,
                         std::chrono::milliseconds timeout, std::optional<uint32_t> stand_in_for) {
  v1::HelloRequest request;
  request.mutable_locate()->set_known_epoch(known.epoch);
  if (stand_in_for) request.mutable_locate()->set_stand_in_for(*stand_in_for);
  v1::HelloReply reply;
  RETURN_IF_ERROR(server.CallOnce(fmt::format("{}Hello", kMethodPrefix), request, reply, timeout));
  if (reply.report().empty()) return FailedPrecondition("it was started without --etcd");
  Located located;
  ASSIGN_OR_RETURN(located.report, ServerReport::Decode(reply.report()));
  if (reply.map().empty()) return located;
  ASSIGN_OR_RETURN(located.newer_map, ClusterMap::Decode(reply.map()));
  if (const ClusterMap& map = *located.newer_map;
      map.id == known.id &&
      (map.layout != known.layout || map.shares.size() == known.shares.size()))
    return located;
  return FailedPrecondition("it belongs to another cluster");
}

Reports Survey(ClusterMap& map, const Dialer& dial, std::chrono::milliseconds timeout) {
  Reports reports;
  // A second round reaches the servers that only a newer map has.
  for (int round = 0; round < 2; ++round) {
    std::vector<std::pair<ServerId, std::string>> asked;
    for (const auto& [id, server] : map.servers) {
      if (!reports.contains(id)) asked.emplace_back(id, server.address);
    }
    if (asked.empty()) break;
    std::vector<StatusOr<Located>> answers(asked.size());
    const size_t width = std::min(asked.size(), kMostCallsAtOnce);
    ThreadPool(width, width).ParallelFor(asked.size(), width, [&](size_t i) {
      answers[i] = Locate(*dial(asked[i].second), map, timeout);
    });
    for (size_t i = 0; i < asked.size(); ++i) {
      StatusOr<ServerReport>& report = reports[asked[i].first];
      if (!answers[i].ok()) {
        report = answers[i].status();
        continue;
      }
      report = answers[i]->report;
      if (report->id != asked[i].first) report = Unavailable("another server has its address");
      const std::optional<ClusterMap>& newer = answers[i]->newer_map;
      if (newer && newer->epoch > map.epoch) map = *newer;
    }
  }
  for (const auto& [id, server] : map.servers)
    reports.try_emplace(id, Unavailable("it has only just joined"));
  return reports;
}

}  // namespace sparsekv
