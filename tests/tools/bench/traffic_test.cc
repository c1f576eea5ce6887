#include "tools/bench/traffic.h"

#include <cmath>
#include <set>

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(Traffic, DrawsEachRankInProportionToItsPower) {
  constexpr size_t kRows = 50;
  constexpr int kDraws = 100'000;
  for (const double skew : {0.0, 0.5, 0.99, 1.0, 2.0}) {
    Traffic traffic(kRows, skew, /*seed=*/1);
    std::vector<double> counts(kRows);
    for (int i = 0; i < kDraws; ++i) ++counts.at(traffic.NextRank());
    double total = 0;
    for (size_t rank = 0; rank < kRows; ++rank) total += std::pow(rank + 1, -skew);
    for (size_t rank = 0; rank < kRows; ++rank) {
      const double expected = kDraws * std::pow(rank + 1, -skew) / total;
      EXPECT_NEAR(counts[rank], expected, 4.5 * std::sqrt(expected)) << skew << " " << rank;
    }
  }
}

TEST(Traffic, GivesEachRankARowOfItsOwn) {
  for (const uint64_t count : {1, 2, 1000, 1024, 4097}) {
    const Traffic traffic(count, 1, /*seed=*/1);
    std::set<uint64_t> rows;
    for (uint64_t rank = 0; rank < count; ++rank) rows.insert(traffic.RowOfRank(rank));
    EXPECT_EQ(rows.size(), count);
    EXPECT_EQ(*rows.rbegin(), count - 1);
  }
}

}  // namespace
}  // namespace sparsekv
