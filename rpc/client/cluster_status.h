// Finds out how a cluster is doing. Unlike a client, it works while some servers are down.
#pragma once

#include "base/status.h"
#include "sparsekv/client.h"

namespace sparsekv {

struct ServerStatus {
  std::string address;
  // Unknown for a server that is down, unless the other servers leave only one place for it.
  std::optional<uint32_t> index;
  Status answer;  // Why it counts as down.
};

struct ClusterStatus {
  uint64_t id = 0;  // 0 until a client has used the servers, and for read-only servers.
  uint64_t epoch = 0;
  uint32_t count = 0;
  std::vector<ServerStatus> servers;  // By index.
  // What keeps clients from working although every server is up, such as lost rows.
  Status problem;

  bool healthy() const;
};

// Fails only if no server answers.
StatusOr<ClusterStatus> FindClusterStatus(std::string_view addresses,
                                          const Client::Options& options);

}  // namespace sparsekv
