// Checks that the fuzz targets' seeds are valid inputs.
#include "tests/fuzz/targets.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

// From seeds that a parser refuses, the fuzzer would explore little beyond the first check.
TEST(FuzzTargets, AcceptTheirSeedsAndRefuseSomeMutants) {
  std::mt19937_64 random(Seed());
  for (const auto& [name, target] : FuzzTargets()) {
    size_t refused = 0;
    for (const std::string& seed : target.seeds()) {
      EXPECT_EQ(target.run(seed), OkStatus()) << name << ", variant " << int{seed[0]};
      for (int i = 0; i < 30; ++i) {
        std::string mutant = seed;
        mutant[random() % mutant.size()] = static_cast<char>(random());
        refused += target.run(mutant).ok() ? 0 : 1;
      }
    }
    EXPECT_GT(refused, 0) << name;
  }
}

}  // namespace
}  // namespace sparsekv
