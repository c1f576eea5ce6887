// The subcommand that shows how a cluster is doing.
#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/hash.h"
#include "rpc/client/cluster_status.h"
#include "tools/serve/commands.h"

namespace sparsekv {
namespace {

std::string_view RoleOf(const ServerStatus& server) {
  return server.answer.ok() ? "primary" : "down";
}

void PrintJson(const ClusterStatus& status) {
  Json servers = Json::array();
  for (const ServerStatus& server : status.servers) {
    Json& entry = servers.emplace_back(Json{{"address", server.address},
                                            {"index", server.index ? Json(*server.index) : Json()},
                                            {"role", RoleOf(server)}});
    if (!server.answer.ok()) entry["error"] = MessageOf(server.answer);
  }
  Json json{{"cluster", status.id != 0 ? Json(Hex(status.id)) : Json()},
            {"epoch", status.epoch},
            {"count", status.count},
            {"copies", 1},
            {"healthy", status.healthy()},
            {"servers", std::move(servers)}};
  if (!status.problem.ok()) json["error"] = MessageOf(status.problem);
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

void PrintTable(const ClusterStatus& status) {
  const size_t up = std::ranges::count(status.servers, "primary", RoleOf);
  fmt::print("{}: {} of {} servers up, {}\n\n", status.healthy() ? "healthy" : "NOT HEALTHY", up,
             status.count,
             status.id != 0 ? fmt::format("cluster {}, epoch {}", Hex(status.id), status.epoch)
                            : "in no cluster yet");
  size_t width = std::string_view("address").size();
  for (const ServerStatus& server : status.servers) width = std::max(width, server.address.size());
  fmt::print("index  {:<{}}  role\n", "address", width);
  for (const ServerStatus& server : status.servers) {
    fmt::print("{:>5}  {:<{}}  {}\n", server.index ? std::to_string(*server.index) : "?",
               server.address, width, RoleOf(server));
  }
  if (!status.healthy()) fmt::print("\n");
  for (const ServerStatus& server : status.servers) {
    if (!server.answer.ok()) fmt::print("{}\n", MessageOf(server.answer));
  }
  if (!status.problem.ok()) fmt::print("{}\n", MessageOf(status.problem));
}

}  // namespace

Status ShowStatus(const StoreArgument& store, bool json) {
  if (!store.remote())
    return InvalidArgument("status shows servers; write them as grpc://host:port,host:port");
  ASSIGN_OR_RETURN(const Client::Options options, ClientOptions(store));
  ASSIGN_OR_RETURN(const ClusterStatus status, FindClusterStatus(store.location, options));
  json ? PrintJson(status) : PrintTable(status);
  return OkStatus();
}

}  // namespace sparsekv
