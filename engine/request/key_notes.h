// What the library knows about an op's keys, so that a store can skip work.
#pragma once

#include "base/bytes.h"
#include "sparsekv/operations.h"

namespace sparsekv {

// An op with notes has keys that are the library's own, and so cannot change during the call. A
// store that ignores the notes gives the same results.
struct KeyNotes {
  // No key repeats. A write's values are then the library's own sums.
  bool distinct = false;
  // A push of the same keys follows this read. A store in this process then fills in `places`.
  bool will_push = false;
  Buffer<uint32_t> places = {};  // See Places.
};

template <typename Op>
bool HasDistinctKeys(const Op& op) {
  return op.notes != nullptr && op.notes->distinct;
}

inline std::span<const uint32_t> PlacesOf(const WriteOp& op) {
  const bool known = op.notes != nullptr && op.notes->places.size() == op.keys.size();
  return known ? op.notes->places.span() : std::span<uint32_t>();
}

}  // namespace sparsekv
