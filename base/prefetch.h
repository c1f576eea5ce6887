// Prefetches memory into the CPU's cache.
#pragma once

#include <cstddef>

namespace sparsekv {

// Prefetches into the L2 cache, which can have more misses in flight than L1. On a Zen 4, that
// halves the time to read scattered rows.
inline void PrefetchLine(const void* address) {
  __builtin_prefetch(address, 0, 2);
  // Without this, GCC decides that the function has no effect, and deletes calls to it.
  asm volatile("");
}

inline void PrefetchBytes(const void* first, size_t count) {
  const auto* bytes = static_cast<const std::byte*>(first);
#pragma GCC unroll 8
  for (size_t offset = 0; offset < count; offset += 64) PrefetchLine(bytes + offset);
  PrefetchLine(bytes + count - 1);
}

}  // namespace sparsekv
