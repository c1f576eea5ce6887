// Reads and changes a cluster's map in etcd. Safety rests only on the transaction that compares the
// map's revision and writes it.
#pragma once

#include "rpc/client/locate.h"
#include "rpc/replica/options.h"

namespace sparsekv {

// Not thread-safe. Each call tries etcd's members in turn, for a second each.
class EtcdMap {
 public:
  static StatusOr<EtcdMap> Open(const EtcdOptions& options, std::string_view cluster);

  // Returns nothing if the map is as this object last read or wrote it, and NotFound if there is
  // none.
  StatusOr<std::optional<ClusterMap>> Read();
  // Writes the map, unless it has changed since then. After an error, etcd may yet write it.
  StatusOr<bool> Replace(const ClusterMap& map);

 private:
  Status Call(const std::string& path, const google::protobuf::MessageLite& request,
              google::protobuf::MessageLite& reply);

  std::string key_;
  std::vector<std::unique_ptr<Connection>> members_;
  size_t current_ = 0;
  int64_t revision_ = 0;
};

}  // namespace sparsekv
