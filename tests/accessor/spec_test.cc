// Specs as JSON, their validation, and the initializers' distributions.
#include <algorithm>
#include <cmath>

#include "accessor/initializer.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(Spec, SurvivesJson) {
  for (const VariableSpec& spec : {VariableSpec{1, SGD{0.1}, Constant{-2}, UINT64_MAX},
                                   VariableSpec{kMaxDim, Adagrad{1, 2, 3, 4}, Normal{1, 2}},
                                   VariableSpec{3, RowwiseAdagrad{}, TruncatedNormal{}},
                                   VariableSpec{6, Adam{}, Uniform{}, 0, Shape{2, 3}},
                                   VariableSpec{1, Adam{}, Uniform{}, 0, Shape{}}}) {
    EXPECT_EQ(Must(SpecFromJson(ToJson(spec))), spec);
  }
  EXPECT_EQ(Must(SpecFromJson(R"({"dim": 4, "optimizer": {"type": "adam"}})")),
            (VariableSpec{4, Adam{}}));
}

TEST(Spec, NamesWhatIsWrong) {
  for (const auto& [json, phrase] : std::map<std::string, std::string>{
           {R"({})", "dim must be from 1"},
           {R"({"dim": -1})", "whole number"},
           {R"({"dim": 4294967297})", "dim must be from 1"},
           {R"({"dim": 1, "width": 2})", "no field width"},
           {R"({"dim": 1, "optimizer": {"type": "lion"}})", "lion"},
           {R"({"dim": 1, "optimizer": {"type": "sgd", "rate": 1}})", "sgd has no setting rate"},
           {R"({"dim": 1, "optimizer": {"type": "sgd", "lr": -1}})", "lr must be zero or more"},
           {R"({"dim": 1, "optimizer": {"type": "sgd", "lr": 1e39}})", "lr must be finite"},
           {R"({"dim": 1, "optimizer": {"type": "adam", "beta2": 1}})", "beta2 must be below one"},
           {R"({"dim": 1, "optimizer": {"type": "adam", "eps": 1e-50}})", "eps must be above zero"},
           {R"({"dim": 1, "initializer": {"type": "uniform", "low": 1}})", "above high"},
           {R"({"dim": 1, "shape": [1], "optimizer": {"type": "rowwise_adagrad"}})",
            "for sparse variables"},
           {R"({"dim": 1024, "shape": [4294967296, 4294967296]})", "at most"},
           {R"({"dim": 1)", "bad spec"}}) {
    EXPECT_ERROR(SpecFromJson(json), kInvalidArgument, phrase) << json;
  }
}

Floats Draw(const Initializer& initializer, uint64_t seed, size_t keys) {
  constexpr size_t kDim = 5;
  Floats values(keys * kDim);
  for (Key key = 0; key < keys; ++key)
    FirstWeights(initializer, seed, key, std::span(values).subspan(key * kDim, kDim));
  return values;
}

// A Kolmogorov-Smirnov test: a correct generator stays within the bound 999 times in 1,000.
void ExpectDistribution(const Initializer& initializer, const std::function<double(double)>& cdf) {
  Floats values = Draw(initializer, 1, 100'000);
  std::ranges::sort(values);
  const auto count = static_cast<double>(values.size());
  double distance = 0;
  for (size_t i = 0; i < values.size(); ++i)
    distance = std::max(distance, std::abs(cdf(values[i]) - static_cast<double>(i) / count));
  EXPECT_LT(distance, 1.95 / std::sqrt(count));
}

double NormalCdf(double z) { return std::erfc(-z / std::sqrt(2)) / 2; }

TEST(Initializer, FollowsItsDistribution) {
  ExpectDistribution(Uniform{-1, 3}, [](double x) { return (x + 1) / 4; });
  ExpectDistribution(Normal{1, 2}, [](double x) { return NormalCdf((x - 1) / 2); });
  ExpectDistribution(TruncatedNormal{1, 2}, [](double x) {
    return (NormalCdf((x - 1) / 2) - NormalCdf(-2)) / (1 - 2 * NormalCdf(-2));
  });
  EXPECT_THAT(Draw(Constant{0.5}, 1, 3), testing::Each(0.5));
}

TEST(Initializer, DependsOnlyOnSeedAndKey) {
  EXPECT_EQ(Draw(Normal{}, 1, 10), Draw(Normal{}, 1, 10));
  EXPECT_NE(Draw(Normal{}, 1, 10), Draw(Normal{}, 2, 10));
}

}  // namespace
}  // namespace sparsekv
