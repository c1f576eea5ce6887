// Adam and its relatives.
#include <cmath>

#include "accessor/rule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "accessor/adam.cc"
#include <hwy/foreach_target.h>

#include "accessor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsekv::HWY_NAMESPACE {

struct AdamSettings {
  explicit AdamSettings(const Coefficients& coefficients)
      : rate(coefficients[0]),
        eps(coefficients[1]),
        mean_gain(coefficients[2]),
        square_gain(coefficients[3]) {}

  float rate;
  float eps;
  float mean_gain;
  float square_gain;
};

// Updates the two moments for one vector of weights at index `i`, and then those weights.
template <typename D>
HWY_INLINE void AdamStep(D d, const AdamSettings& adam, RowUpdate row, size_t i, hn::Vec<D>& mean,
                         hn::Vec<D>& square) {
  const auto g = hn::LoadU(d, row.gradient + i);
  mean = Approach(d, mean, g, adam.mean_gain);
  square = Approach(d, square, Capped(d, hn::Mul(g, g)), adam.square_gain);
  Descend(d, adam.rate, hn::Div(mean, hn::Add(hn::Sqrt(square), hn::Set(d, adam.eps))),
          row.weights + i);
}

HWY_INLINE void AdamRow(const AdamSettings& adam, size_t dim, RowUpdate row) {
  ForEachVector(dim, [&](auto d, size_t i) HWY_ATTR {
    auto mean = hn::LoadU(d, row.state + i);
    auto square = hn::LoadU(d, row.state + dim + i);
    AdamStep(d, adam, row, i, mean, square);
    StoreIfFinite(d, mean, row.state + i);
    StoreIfFinite(d, square, row.state + dim + i);
  });
}

void AdamKernel(const Coefficients& coefficients, size_t dim, std::span<const RowUpdate> rows) {
  const AdamSettings adam(coefficients);
  for (const RowUpdate row : rows) AdamRow(adam, dim, row);
}

// Applies Adam's bias correction to the rate, using the powers of beta1 and beta2 that the row
// stores. Then advances the powers by one step.
HWY_INLINE AdamSettings CorrectedFor(float* powers, AdamSettings adam) {
  // Keeps 1 - power above zero, should a power be assigned or rounded to 1.
  constexpr float kLeastBias = 0x1p-24F;
  adam.rate *= std::sqrt(std::max(1 - powers[1], kLeastBias)) / std::max(1 - powers[0], kLeastBias);
  powers[0] *= 1 - adam.mean_gain;
  powers[1] *= 1 - adam.square_gain;
  return adam;
}

void PaddleAdamKernel(const Coefficients& coefficients, size_t dim,
                      std::span<const RowUpdate> rows) {
  const AdamSettings adam(coefficients);
  for (const RowUpdate row : rows) AdamRow(CorrectedFor(row.state + 2 * dim, adam), dim, row);
}

void PaddleSharedAdamKernel(const Coefficients& coefficients, size_t dim,
                            std::span<const RowUpdate> rows) {
  for (const RowUpdate row : rows) {
    const AdamSettings adam = CorrectedFor(row.state + 2, AdamSettings(coefficients));
    const float share = 1 / static_cast<float>(dim);
    float means = 0;
    float squares = 0;
    ForEachVector(dim, [&](auto d, size_t i) HWY_ATTR {
      auto mean = hn::Set(d, row.state[0]);
      auto square = hn::Set(d, row.state[1]);
      AdamStep(d, adam, row, i, mean, square);
      means += hn::GetLane(hn::SumOfLanes(d, hn::Mul(mean, hn::Set(d, share))));
      squares += hn::GetLane(hn::SumOfLanes(d, hn::Mul(square, hn::Set(d, share))));
    });
    StoreIfFinite(means, &row.state[0]);
    StoreIfFinite(squares, &row.state[1]);
  }
}

void AdamD2SumKernel(const Coefficients& coefficients, size_t dim,
                     std::span<const RowUpdate> rows) {
  const float rate = coefficients[0];
  const float eps = coefficients[1];
  const float gain = coefficients[2];
  const float decay = coefficients[3];
  for (const RowUpdate row : rows) {
    ForEachVector(dim, [&](auto d, size_t i) HWY_ATTR {
      const auto g = hn::LoadU(d, row.gradient + i);
      const auto steps = hn::MulAdd(hn::Set(d, decay), hn::LoadU(d, row.state + i), hn::Set(d, 1));
      const auto squares = Capped(
          d, hn::MulAdd(hn::Set(d, decay), hn::LoadU(d, row.state + dim + i), hn::Mul(g, g)));
      const auto moment = Approach(d, hn::LoadU(d, row.state + 2 * dim + i), g, gain);
      const auto floor = hn::Mul(steps, hn::Set(d, eps));
      const auto scale = hn::Sqrt(hn::Div(hn::Add(steps, floor), hn::Add(squares, floor)));
      StoreIfFinite(d, steps, row.state + i);
      StoreIfFinite(d, squares, row.state + dim + i);
      StoreIfFinite(d, moment, row.state + 2 * dim + i);
      Descend(d, rate, hn::Mul(moment, scale), row.weights + i);
    });
  }
}

}  // namespace sparsekv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsekv {
namespace {

HWY_EXPORT(AdamKernel);
HWY_EXPORT(PaddleAdamKernel);
HWY_EXPORT(PaddleSharedAdamKernel);
HWY_EXPORT(AdamD2SumKernel);

// PyTorch's SparseAdam adds epsilon before the bias correction. Its Adam and AdamW add it after.
template <typename Settings>
Rule AdamRule(const Settings& adam, uint32_t dim, bool eps_after_correction) {
  return {.state = {{"exp_avg", dim}, {"exp_avg_sq", dim}},
          .kernel = SPARSEKV_KERNEL(AdamKernel),
          .coefficients =
              [adam, eps_after_correction](uint64_t step, double lr) {
                const double mean_bias = 1 - std::pow(adam.beta1, step);
                const double root_bias = std::sqrt(1 - std::pow(adam.beta2, step));
                return CoefficientsOf(lr * root_bias / mean_bias,
                                      eps_after_correction ? adam.eps * root_bias : adam.eps,
                                      1 - adam.beta1, 1 - adam.beta2);
              },
          .decouples_decay = std::is_same_v<Settings, AdamW>};
}

template <typename Settings>
Rule PaddleRule(const Settings& adam, uint32_t moments, Kernel kernel) {
  return {.state = {{"exp_avg", moments},
                    {"exp_avg_sq", moments},
                    {"beta1_pow", 1, static_cast<float>(adam.beta1)},
                    {"beta2_pow", 1, static_cast<float>(adam.beta2)}},
          .kernel = kernel,
          .coefficients =
              [adam](uint64_t, double lr) {
                return CoefficientsOf(lr, adam.eps, 1 - adam.beta1, 1 - adam.beta2);
              },
          .suits = Rule::Suits::kSparse};
}

}  // namespace

Rule MakeRule(const Adam& adam, RuleShape shape) { return AdamRule(adam, shape.dim, shape.dense); }

Rule MakeRule(const AdamW& adam, RuleShape shape) { return AdamRule(adam, shape.dim, true); }

Rule MakeRule(const PaddleAdam& adam, RuleShape shape) {
  return PaddleRule(adam, shape.dim, SPARSEKV_KERNEL(PaddleAdamKernel));
}

Rule MakeRule(const PaddleSharedAdam& adam, RuleShape /*shape*/) {
  return PaddleRule(adam, 1, SPARSEKV_KERNEL(PaddleSharedAdamKernel));
}

Rule MakeRule(const AdamD2Sum& adam, RuleShape shape) {
  return {.state = {{"d2sum", shape.dim}, {"g2sum", shape.dim}, {"moment", shape.dim}},
          .kernel = SPARSEKV_KERNEL(AdamD2SumKernel),
          .coefficients =
              [adam](uint64_t, double lr) {
                return CoefficientsOf(lr, adam.eps, 1 - adam.mom_decay, adam.ada_decay);
              },
          .suits = Rule::Suits::kDense};
}

}  // namespace sparsekv
#endif
