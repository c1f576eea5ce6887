// The kinds of row. It is in base/ because both accessor/ and table/ need it.
#pragma once

#include <cstdint>

namespace sparsekv {

// The values are bits of a record's flags. A short or waiting row uses only the start of a full
// payload, and the remaining bytes count as zeros.
enum class RowKind : uint8_t {
  kFull = 0,
  kAbsent = 2,    // The key has no row.
  kShort = 16,    // A click-through row that has its first weight, but not yet its embedding.
  kWaiting = 48,  // Short, and not yet admitted: reads and sizes leave it out.
};

}  // namespace sparsekv
