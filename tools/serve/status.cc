// The subcommand that shows how a cluster is doing.
#include <nlohmann/json.hpp>

#include <algorithm>

#include "rpc/client/cluster_status.h"
#include "tools/serve/commands.h"

namespace sparsekv {
namespace {

std::string_view RoleOf(const ServerStatus& server) {
  constexpr std::array kNames{"primary", "backup", "syncing", "spare", "down"};
  return kNames[static_cast<size_t>(server.role)];
}

void PrintJson(const ClusterStatus& status) {
  Json servers = Json::array();
  for (const ServerStatus& server : status.servers) {
    Json& entry = servers.emplace_back(Json{{"address", server.address},
                                            {"index", server.index ? Json(*server.index) : Json()},
                                            {"role", RoleOf(server)}});
    if (!server.answer.ok()) entry["error"] = MessageOf(server.answer);
    if (!server.zone.empty()) entry["zone"] = server.zone;
    if (!server.note.empty()) entry["note"] = server.note;
  }
  Json json{{"cluster", status.cluster.empty() ? Json() : Json(status.cluster)},
            {"epoch", status.epoch},
            {"count", status.count},
            {"copies", status.copies},
            {"healthy", status.healthy()},
            {"servers", std::move(servers)}};
  if (!status.problem.ok()) json["error"] = MessageOf(status.problem);
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

void PrintTable(const ClusterStatus& status) {
  const size_t up = status.servers.size() - std::ranges::count(status.servers, "down", RoleOf);
  fmt::print("{}: {} of {} servers up, {}{}\n\n", status.healthy() ? "healthy" : "NOT HEALTHY", up,
             std::max<size_t>(status.count * status.copies, status.servers.size()),
             status.copies > 1 ? fmt::format("{} copies of each share, ", status.copies) : "",
             status.cluster.empty()
                 ? "in no cluster yet"
                 : fmt::format("cluster {}, epoch {}", status.cluster, status.epoch));
  size_t width = std::string_view("address").size();
  for (const ServerStatus& server : status.servers) width = std::max(width, server.address.size());
  fmt::print("index  {:<{}}  role\n", "address", width);
  for (const ServerStatus& server : status.servers) {
    const std::string index = server.index                        ? std::to_string(*server.index)
                              : server.role == ServerRole::kSpare ? "-"
                                                                  : "?";
    fmt::print("{:>5}  {:<{}}  {}{}{}\n", index, server.address, width, RoleOf(server),
               server.zone.empty() ? "" : " in " + server.zone,
               server.note.empty() ? "" : ": " + server.note);
  }
  if (up != status.servers.size() || !status.problem.ok()) fmt::print("\n");
  for (const ServerStatus& server : status.servers) {
    if (!server.answer.ok()) fmt::print("{}\n", MessageOf(server.answer));
  }
  if (!status.problem.ok()) fmt::print("{}\n", MessageOf(status.problem));
}

}  // namespace

Status ShowStatus(const StoreArgument& store, bool json) {
  if (!store.remote())
    return InvalidArgument("status shows servers; write them as grpc://host:port,host:port");
  const Client::Options options = ClientOptions(store);
  ASSIGN_OR_RETURN(const ClusterStatus status, FindClusterStatus(store.location, options));
  json ? PrintJson(status) : PrintTable(status);
  return OkStatus();
}

}  // namespace sparsekv
