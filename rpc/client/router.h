// Keeps a client's connections pointed at the primaries of a cluster under etcd. It learns the map
// from the servers, and never talks to etcd.
#pragma once

#include <set>

#include "base/threads.h"
#include "rpc/client/locate.h"

namespace sparsekv {

using Connections = std::vector<std::unique_ptr<Connection>>;

// Thread-safe.
class Router {
 public:
  // Fills `shares` with a connection for each, and they must outlive the router. `seeds` are the
  // addresses that the user gave, and the first has answered.
  Router(ClusterMap map, std::vector<std::string> seeds, Dialer dial, Connections& shares);

  // Call it before a load of all variables, or accepting a loss. It has a server stand in for each
  // share that has no copy in sync left.
  Status FindStandIns(std::chrono::milliseconds timeout);

  ClusterMap map() const;
  // A map with a new layout marks the connections as resized. They then move no more.
  void Learn(const ClusterMap& map);
  // Stops asking for the map, since a successor does.
  void Retire() { retired_ = true; }
  bool resized() const { return shares_[0]->resized; }
  const std::vector<std::string>& seeds() const { return seeds_; }
  const Dialer& dial() const { return dial_; }

 private:
  void PointConnections() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Refresh();

  const std::vector<std::string> seeds_;
  const Dialer dial_;
  const Connections& shares_;
  std::atomic<bool> retired_ = false;

  mutable Mutex mutex_;
  ClusterMap map_ ABSL_GUARDED_BY(mutex_);
  std::set<uint32_t> troubled_ ABSL_GUARDED_BY(mutex_);  // Shares whose calls fail or hang.

  // Used only by Refresh.
  size_t turn_;
  std::map<std::string, std::unique_ptr<Connection>> others_;  // Open only while there is trouble.
  std::optional<Periodic> refresher_;
};

}  // namespace sparsekv
