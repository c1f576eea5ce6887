// Asks the servers about their variables, and merges the answers.
#pragma once

#include "rpc/client/cluster.h"

namespace sparsekv {

// Of the named variable, or of all.
StatusOr<StoreStats> FetchStats(const Cluster& cluster, const View& view,
                                std::optional<std::string_view> name);
// Also keeps the schema in the view.
StatusOr<std::shared_ptr<const KnownSchema>> FetchSchema(const Cluster& cluster, const View& view,
                                                         std::string_view name);

}  // namespace sparsekv
