#pragma once

#include <span>

#include "sparsekv/spec.h"

namespace sparsekv {

// The first weights of the row `key`. The same bits on every machine and in every release: saves
// leave untrained rows out, and rely on that.
void FirstWeights(const Initializer& initializer, uint64_t seed, Key key, std::span<float> out);

}  // namespace sparsekv
