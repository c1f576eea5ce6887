// Finds out how a cluster is doing. Unlike a client, it works while some servers are down.
#pragma once

#include "base/status.h"
#include "sparsekv/client.h"

namespace sparsekv {

enum class ServerRole : uint8_t { kPrimary, kBackup, kSyncing, kSpare, kDown };

struct ServerStatus {
  std::string address;
  // Its share. Without etcd, that is unknown for a server that is down, unless the other servers
  // leave only one place for it.
  std::optional<uint32_t> index;
  Status answer;  // Why it counts as down.
  ServerRole role = ServerRole::kDown;
  std::string zone;
  std::string note;  // Such as why it was dropped.
};

struct ClusterStatus {
  // Its name under etcd. Otherwise its id, which is empty until a client has used the servers, and
  // for read-only servers.
  std::string cluster;
  uint64_t epoch = 0;
  uint32_t count = 0;
  uint32_t copies = 1;
  std::vector<ServerStatus> servers;  // By index.
  bool has_all_copies = false;
  // What keeps clients from working, such as lost rows. Without etcd, it is looked for only if
  // every server is up.
  Status problem;

  bool healthy() const { return has_all_copies && problem.ok(); }
};

// Fails only if no server answers.
StatusOr<ClusterStatus> FindClusterStatus(std::string_view addresses,
                                          const Client::Options& options);

}  // namespace sparsekv
