// The changes of the map that users ask for: resizes, other numbers of copies, and drains.
#pragma once

#include "rpc/wire/cluster_map.h"
#include "sparsekv/v1/sparsekv.pb.h"

namespace sparsekv {

// Returns whether it has changed the map. The caller must already have raised the map's epoch.
StatusOr<bool> Rearrange(ClusterMap& map, const v1::ManageRequest& request);

}  // namespace sparsekv
