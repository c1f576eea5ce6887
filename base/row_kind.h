// The one fact about a row that both its meaning and its storage depend on.
#pragma once

#include <cstdint>

namespace sparsekv {

// The values are bits of a record's flags. Past its short length, a short payload is all zeros.
enum class RowKind : uint8_t {
  kFull = 0,
  kAbsent = 2,
  kShort = 16,
  kWaiting = 48,  // Short, and not yet admitted: reads and sizes leave it out.
};

}  // namespace sparsekv
