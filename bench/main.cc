// Runs the benchmarks named on the command line, or all. Exits with 1 if a target is missed.
#include <algorithm>

#include "bench/harness.h"

int main(int argc, char** argv) try {
  using Benchmark = std::pair<std::string_view, void (*)()>;
  // The footprint comes first, while this process has no freed memory to reuse.
  const std::vector<Benchmark> benchmarks{
      {"footprint", sparsekv::FootprintBenchmark}, {"memory", sparsekv::MemoryBenchmark},
      {"grpc", sparsekv::GrpcBenchmark},           {"log", sparsekv::LogBenchmark},
      {"save", sparsekv::SaveBenchmark},           {"spill", sparsekv::SpillBenchmark}};
  const std::vector<std::string_view> wanted(argv + 1, argv + argc);
  for (const std::string_view name : wanted) {
    if (std::ranges::count(benchmarks, name, &Benchmark::first) != 0) continue;
    fmt::print(stderr, "no benchmark \"{}\"; there are:\n", name);
    for (const Benchmark& benchmark : benchmarks) fmt::print(stderr, "  {}\n", benchmark.first);
    return 2;
  }
  for (const auto& [name, run] : benchmarks) {
    if (wanted.empty() || std::ranges::count(wanted, name) != 0) run();
  }
  return sparsekv::AllTargetsMet() ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
