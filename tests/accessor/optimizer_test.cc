// Each kernel against its textbook formula in double precision.
#include <hwy/targets.h>

#include <cmath>

#include "accessor/accessor.h"
#include "accessor/vectors.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

// Weights, then state.
using Exact = std::vector<double>;
using Formula = std::function<void(Exact& row, const Floats& gradient, double step)>;

void OnEveryTarget(const std::function<void()>& test) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

void ExpectMatches(const Optimizer& optimizer, bool dense, const Formula& formula) {
  OnEveryTarget([&] {
    std::mt19937_64 random(1);
    for (uint32_t dim = 1; dim <= 67; ++dim) {
      const Accessor accessor(
          {dim, optimizer, Uniform{-1, 1}, 0, dense ? std::optional(Shape{dim}) : std::nullopt}, 7);
      Floats row(accessor.payload_bytes() / sizeof(float));
      accessor.Initialize(dim, reinterpret_cast<std::byte*>(row.data()));
      Exact exact(row.begin(), row.end());
      for (int step = 1; step <= 5; ++step) {
        const Floats gradient = RandomFloats(random, dim);
        float* rows = row.data();
        const float* gradients = gradient.data();
        accessor.rule().kernel(accessor.rule().coefficients(step, std::nullopt), dim, &rows,
                               &gradients, 1);
        formula(exact, gradient, step);
      }
      for (size_t i = 0; i < row.size(); ++i)
        ASSERT_NEAR(row[i], exact[i], 2e-6) << "dim " << dim << ", element " << i;
    }
  });
}

TEST(Optimizer, Sgd) {
  ExpectMatches(SGD{0.3}, false, [](Exact& row, const Floats& g, double) {
    for (size_t i = 0; i < g.size(); ++i) row[i] -= 0.3 * g[i];
  });
}

TEST(Optimizer, Adagrad) {
  ExpectMatches(Adagrad{0.3, 0.5, 0.1, 0.01}, false, [](Exact& row, const Floats& g, double step) {
    for (size_t i = 0; i < g.size(); ++i) {
      double& sum = row[g.size() + i];
      sum = (step == 1 ? 0.1 : sum) + std::pow(g[i], 2);
      row[i] -= 0.3 / (1 + (step - 1) * 0.5) * g[i] / (std::sqrt(sum) + 0.01);
    }
  });
}

TEST(Optimizer, RowwiseAdagrad) {
  ExpectMatches(RowwiseAdagrad{0.3, 0, 0.1, 0.01}, false, [](Exact& row, const Floats& g, double) {
    for (const float x : g) row.back() += std::pow(x, 2) / static_cast<double>(g.size());
    for (size_t i = 0; i < g.size(); ++i) row[i] -= 0.3 * g[i] / (std::sqrt(row.back()) + 0.01);
  });
}

TEST(Optimizer, AdamPlacesEpsilonAsPyTorchDoes) {
  for (const bool dense : {false, true}) {
    ExpectMatches(
        Adam{0.1, 0.8, 0.99, 0.01}, dense, [dense](Exact& row, const Floats& g, double step) {
          for (size_t i = 0; i < g.size(); ++i) {
            const double m = row[g.size() + i] = 0.8 * row[g.size() + i] + 0.2 * g[i];
            const double v = row[2 * g.size() + i] =
                0.99 * row[2 * g.size() + i] + 0.01 * std::pow(g[i], 2);
            const double root_bias = std::sqrt(1 - std::pow(0.99, step));
            const double denominator =
                dense ? std::sqrt(v) / root_bias + 0.01 : (std::sqrt(v) + 0.01) / root_bias;
            row[i] -= 0.1 * m / (1 - std::pow(0.8, step)) / denominator;
          }
        });
  }
}

TEST(Vectors, FindsOneBadValueAnywhere) {
  OnEveryTarget([] {
    Floats values(67, -3e38F);
    EXPECT_TRUE(AllFinite(values));
    for (float& value : values) {
      for (const float bad : {NAN, INFINITY, -INFINITY}) {
        value = bad;
        EXPECT_FALSE(AllFinite(values));
      }
      value = -0.0F;
    }
    EXPECT_TRUE(AllFinite(values));
  });
}

}  // namespace
}  // namespace sparsekv
