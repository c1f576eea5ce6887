// Asks the servers of a cluster under etcd for the map, and how they are.
#pragma once

#include "rpc/client/connection.h"
#include "rpc/wire/cluster_map.h"

namespace sparsekv {

// Opens connections to a cluster's servers, with a client's token and TLS settings.
struct Dialer {
  std::unique_ptr<Connection> operator()(const std::string& address) const {
    return std::make_unique<Connection>(address, secrets);
  }

  ClientSecrets secrets;
};

struct Located {
  ServerReport report;
  std::optional<ClusterMap> newer_map;
};

// With `stand_in_for`, it also asks the server to stand in for that share.
StatusOr<Located> Locate(Connection& server, const ClusterMap& known,
                         std::chrono::milliseconds timeout,
                         std::optional<uint32_t> stand_in_for = std::nullopt);

// For each server, its report or why it gave none.
using Reports = std::map<ServerId, StatusOr<ServerReport>>;
// Asks every server of the map. If some server has a newer map, it replaces `map` with that.
Reports Survey(ClusterMap& map, const Dialer& dial, std::chrono::milliseconds timeout);

}  // namespace sparsekv
