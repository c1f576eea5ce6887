// The weights that a new row starts with.
#pragma once

#include <span>

#include "sparsekv/spec.h"

namespace sparsekv {

// Fills `out` with the initial weights for `key`. They must have the same bits on every machine and
// in every release, since saves leave untrained rows out.
void FirstWeights(const Initializer& initializer, uint64_t seed, Key key, std::span<float> out);

}  // namespace sparsekv
