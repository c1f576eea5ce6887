// Makes comparisons fair: copies the store's rows into the peers, and checks that the peers then
// compute the same weights.
#pragma once

#include "bench/harness.h"
#include "bench/peers/peer.h"

namespace sparsekv {

using NamedPeers = std::vector<std::pair<std::string, std::unique_ptr<peers::Peer>>>;

peers::Shape PeerShape(uint32_t dim);
void CopyRows(Store& store, uint32_t dim, const NamedPeers& peers);
// Pushes a few skewed batches to the store and to each peer, and throws if their weights differ.
void RequireParity(Store& store, uint32_t dim, const NamedPeers& peers);

}  // namespace sparsekv
