// The changes of the map by which servers join a cluster and find their places in it. These
// functions leave the map's epoch to the caller.
#pragma once

#include "rpc/wire/cluster_map.h"

namespace sparsekv {

// The reason for which a share drops a copy that is in order.
inline constexpr std::string_view kSurplus = "the share has enough copies without it";
inline constexpr std::string_view kDrained = "it was drained";

// Records a server that has started. If it was a primary, it no longer is.
Status Register(ClusterMap& map, ServerId id, ClusterMap::Server server, bool is_blank);
// Gives a share that has no server yet to one that brings its rows.
Status Adopt(ClusterMap& map, ServerId id, uint32_t share);

// Gives a spare the place where it is most needed. That may be in a share that has all its copies,
// if two of them are in one host or zone. Returns false if there is no such place.
bool TakePlace(ClusterMap& map, ServerId id, std::optional<uint32_t> rows_of);
// How likely the server is to fail together with the others.
int Crowding(const ClusterMap& map, ServerId id, const std::vector<ServerId>& others);
// The backup without which the share's copies are spread best.
ServerId MostRedundant(const ClusterMap& map, const ClusterMap::Share& share);
void Drop(ClusterMap& map, uint32_t share, ServerId id, std::string why);

}  // namespace sparsekv
