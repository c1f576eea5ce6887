// Finding the memory limit in made-up cgroup files.
#include "base/system_limits.h"

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

uint64_t LimitWith(const std::map<std::string, std::string>& files) {
  const TempDir root;
  for (const auto& [name, contents] : files) {
    create_directories((root.path() / name).parent_path());
    WriteFile(root / name, contents);
  }
  return MemoryLimitBytes(root.path());
}

TEST(MemoryLimit, IsTheLowestOnTheWayFromTheProcesssCgroupToTheRoot) {
  EXPECT_EQ(LimitWith({{"proc/self/cgroup", "0::/slurm/job_7/step_0\n"},
                       {"sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max\n"},
                       {"sys/fs/cgroup/slurm/job_7/memory.max", "1000000\n"},
                       {"sys/fs/cgroup/slurm/memory.max", "2000000\n"},
                       {"sys/fs/cgroup/other/memory.max", "10\n"}}),
            1'000'000);
  EXPECT_EQ(LimitWith({{"proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/slurm/job:7\n0::/\n"},
                       {"sys/fs/cgroup/memory/slurm/job:7/memory.limit_in_bytes", "3000000\n"},
                       {"sys/fs/cgroup/memory/other/memory.limit_in_bytes", "10\n"}}),
            3'000'000);
}

TEST(MemoryLimit, IsFoundInAContainerThatSeesItsGroupAsTheRoot) {
  EXPECT_EQ(LimitWith({{"proc/self/cgroup", "4:memory:/docker/abc\n"},
                       {"sys/fs/cgroup/memory/memory.limit_in_bytes", "4000000\n"}}),
            4'000'000);
}

TEST(MemoryLimit, IsOtherwiseTheMachines) { EXPECT_GT(LimitWith({}), 256 * kMiB); }

}  // namespace
}  // namespace sparsekv
