#include "tools/train/classifier_scores.h"

#include <cmath>

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(Metrics, AucCountsOrderedPairsAndHalfOfTheTies) {
  Metrics metrics;
  for (const float logit : {-2.0F, -0.0F, 1.0F}) metrics.Add(logit, false);
  EXPECT_EQ(metrics.auc(), std::nullopt);
  for (const float logit : {-1.0F, 0.0F, 3.0F}) metrics.Add(logit, true);
  EXPECT_EQ(metrics.auc(), 5.5 / 9);
  EXPECT_NEAR(LogLoss(0, true), std::log(2), 1e-12);
  EXPECT_NEAR(LogLoss(1000, false), 1000, 1e-9);
}

}  // namespace
}  // namespace sparsekv
