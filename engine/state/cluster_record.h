// What every server records about the cluster that it belongs to.
#pragma once

#include <vector>

#include "base/json.h"
#include "table/partition.h"

namespace sparsekv {

struct ClusterRecord {
  struct Share {
    PartitionRange partitions;
    uint64_t store = 0;  // The random id of the store that has these partitions' rows.
  };

  uint64_t id = 0;  // Random. 0 until a client has brought the servers together.
  // 1 at the founding. It rises with each load of all variables, and each accepted loss.
  uint64_t epoch = 0;
  std::vector<Share> shares;  // By server index.
  // The catalog's version, which is the number of changes decided, and the id of the last one.
  uint64_t version = 0;
  uint64_t last_change = 0;

  // Whether `a` has finished fewer of the cluster's changes than `b`.
  static bool IsBehind(const ClusterRecord& a, const ClusterRecord& b) {
    return std::pair(a.id != 0, a.version) < std::pair(b.id != 0, b.version);
  }
  bool HasSameHistory(const ClusterRecord& other) const {
    return id == other.id && version == other.version && last_change == other.last_change;
  }
};

Json Encode(const ClusterRecord& record);
// Throws on bad JSON, so call it inside CatchBadJson.
ClusterRecord DecodeCluster(const Json& json);

}  // namespace sparsekv
