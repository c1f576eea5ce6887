// Starts peers from the store's rows, and checks that they go on to compute the same.
#pragma once

#include "bench/harness.h"
#include "bench/peers/peer.h"

namespace sparsekv {

using NamedPeers = std::vector<std::pair<std::string, std::unique_ptr<peers::Peer>>>;

peers::Shape PeerShape(uint32_t dim);
void CopyRows(Store& store, uint32_t dim, const NamedPeers& peers);
// Trains all on a few skewed batches, and throws if they then pull different weights.
void RequireParity(const SparseVariable& emb, uint32_t dim, const NamedPeers& peers);

}  // namespace sparsekv
