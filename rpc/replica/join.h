// Makes a server that has just started a member of its cluster, which it founds if there is none.
#pragma once

#include "engine/state/copy_marker.h"
#include "rpc/replica/etcd_map.h"
#include "rpc/replica/membership.h"

namespace sparsekv {

// The value of CopyMarker::intact_in for a store that is running now.
StatusOr<std::string> IntactIn(Durability durability);

struct Joined {
  ClusterMap map;
  CopyMarker record;  // As the directory has it.
  Membership::Start start;
};

// The caller must have locked the data directory. It waits two minutes at most for etcd. If the
// directory has a store and no CopyMarker, the cluster adopts that store.
StatusOr<Joined> JoinCluster(const ReplicaOptions& options, const Path& root, EtcdMap& etcd,
                             const Dialer& dial);

}  // namespace sparsekv
