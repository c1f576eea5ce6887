// Parses and formats sizes and counts as people write them.
#pragma once

#include <cstdint>
#include <string>

#include "base/status.h"

namespace sparsekv {

// "1073741824", "256MiB", "1.5 GB" or "8G", in any letter case. "8G" is 8 GiB.
StatusOr<uint64_t> ParseSize(std::string_view text);

// "512 B", "1.5 GiB"
std::string FormatSize(uint64_t bytes);

// "1,234,567"
std::string FormatCount(uint64_t count);

}  // namespace sparsekv
