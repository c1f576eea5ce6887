// Runs one benchmark, and prints its figures as lines of JSON. bench/__main__.py calls it.
#include <map>

#include "bench/harness.h"

namespace sparsekv {
namespace {

void Run(const std::string& name) {
  const std::map<std::string, Work> benchmarks{
      {"maps", MapsBenchmark},           {"prefetch", PrefetchBenchmark},
      {"gather", GatherBenchmark},       {"threads", ThreadsBenchmark},
      {"footprint", FootprintBenchmark}, {"growth", GrowthBenchmark},
      {"grpc", GrpcBenchmark},           {"local", LocalBenchmark},
      {"disk", DiskBenchmark},           {"disk-costs", DiskCostsBenchmark},
      {"recovery", RecoveryBenchmark},   {"log", LogBenchmark},
      {"save", SaveBenchmark},           {"spill", SpillBenchmark}};
  if (name == "empty-server") return ServeEmptyCalls();
  Require(benchmarks.contains(name), "give the name of a benchmark; see ./dev bench --help");
  benchmarks.at(name)();
}

}  // namespace
}  // namespace sparsekv

int main(int argc, char** argv) try {
  sparsekv::Run(argc == 2 ? argv[1] : "");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
