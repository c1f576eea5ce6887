#include <cmath>

#include "accessor/rule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "accessor/adam.cc"
#include <hwy/foreach_target.h>

#include "accessor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsekv::HWY_NAMESPACE {

void AdamKernel(const Coefficients& coefficients, size_t dim, float* const* rows,
                const float* const* gradients, size_t count) {
  const float rate = coefficients[0];
  const float eps = coefficients[1];
  const float mean_gain = coefficients[2];
  const float square_gain = coefficients[3];
  for (size_t r = 0; r < count; ++r) {
    float* weights = rows[r];
    float* means = weights + dim;
    float* squares = means + dim;
    const float* gradient = gradients[r];
    ForEachVector(dim, [&](auto d, size_t i) HWY_ATTR {
      const auto g = hn::LoadU(d, gradient + i);
      auto mean = hn::LoadU(d, means + i);
      auto square = hn::LoadU(d, squares + i);
      mean = hn::MulAdd(hn::Sub(g, mean), hn::Set(d, mean_gain), mean);
      // Capped, since an infinite square would turn into NaN at the next step.
      const auto g_squared = hn::Min(hn::Mul(g, g), hn::Set(d, hwy::HighestValue<float>()));
      square = hn::MulAdd(hn::Sub(g_squared, square), hn::Set(d, square_gain), square);
      const auto step = hn::Div(mean, hn::Add(hn::Sqrt(square), hn::Set(d, eps)));
      hn::StoreU(mean, d, means + i);
      hn::StoreU(square, d, squares + i);
      hn::StoreU(hn::NegMulAdd(hn::Set(d, rate), step, hn::LoadU(d, weights + i)), d, weights + i);
    });
  }
}

}  // namespace sparsekv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsekv {

HWY_EXPORT(AdamKernel);

Rule MakeRule(const Adam& adam, const VariableSpec& spec) {
  return {.state = {{"exp_avg", spec.dim}, {"exp_avg_sq", spec.dim}},
          .kernel = [](auto... arguments) { HWY_DYNAMIC_DISPATCH(AdamKernel)(arguments...); },
          .coefficients =
              [adam, dense = spec.shape.has_value()](uint64_t step, std::optional<double> lr) {
                const double mean_bias = 1 - std::pow(adam.beta1, step);
                const double root_bias = std::sqrt(1 - std::pow(adam.beta2, step));
                // Dense Adam adds epsilon after the bias correction, and SparseAdam before it.
                return Coefficients{
                    static_cast<float>(lr.value_or(adam.lr) * root_bias / mean_bias),
                    static_cast<float>(dense ? adam.eps * root_bias : adam.eps),
                    static_cast<float>(1 - adam.beta1), static_cast<float>(1 - adam.beta2)};
              }};
}

}  // namespace sparsekv
#endif
