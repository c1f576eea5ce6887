// How much memory and how many open files this process may have.
#pragma once

#include <cstdint>
#include <filesystem>

namespace sparsekv {

// The machine's memory, or the lowest limit on this process's cgroup and its ancestors. Tests give
// a `root` with a proc/ and a sys/ of their own.
uint64_t MemoryLimitBytes(const std::filesystem::path& root = "/");

// The soft limit, as `ulimit -n` shows it.
uint64_t OpenFileLimit();
// Raises the soft limit to the hard limit. Only servers call it: other programs may use select(),
// which breaks on descriptors above 1,024.
void RaiseOpenFileLimit();

// The shares of the open-file limit. The last quarter is left for the log, saves and the program
// itself.
inline uint64_t MaxConnections() { return OpenFileLimit() / 2; }
inline uint64_t MaxRocksDbFiles() { return OpenFileLimit() / 4; }

}  // namespace sparsekv
