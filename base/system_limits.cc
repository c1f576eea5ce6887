#include "base/system_limits.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace sparsekv {

uint64_t MemoryLimitBytes(const std::filesystem::path& root) {
  uint64_t bytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  const auto apply_limits = [&](const char* mount, const char* file, std::filesystem::path group) {
    for (group = group.relative_path();; group = group.parent_path()) {
      // A cgroup with no limit has "max" in the file, which does not parse as a number.
      if (uint64_t limit = 0; std::ifstream(root / mount / group / file) >> limit)
        bytes = std::min(bytes, limit);
      if (group.empty()) return;
    }
  };
  // Each line is ID:CONTROLLERS:PATH. In cgroup version 2, CONTROLLERS is empty.
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(std::getline(std::getline(groups, id, ':'), controllers, ':'), group);) {
    if (controllers.empty()) apply_limits("sys/fs/cgroup", "memory.max", group);
    if (controllers.find("memory") != std::string::npos)
      apply_limits("sys/fs/cgroup/memory", "memory.limit_in_bytes", group);
  }
  return bytes;
}

uint64_t OpenFileLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

void RaiseOpenFileLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  // A failure is harmless, since OpenFileLimit then reports the old limit.
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace sparsekv
