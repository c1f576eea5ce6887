// Keeps a client of several followers on one save, although each follower switches by itself.
#pragma once

#include "rpc/client/cluster.h"

namespace sparsekv {

// Finds the latest save that every server can answer from, and makes it the cluster's agreed_save.
// Returns Stale if there is none for now.
StatusOr<uint64_t> AgreeOnSave(const Cluster& cluster, const View& view);

StatusOr<ShownSave> FetchShownSave(const Cluster& cluster, const View& view, bool with_attachment);

Status SavesDiffer();

}  // namespace sparsekv
