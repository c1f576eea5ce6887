// Adagrad, by weight and by row.
#include <cmath>

#include "accessor/rule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "accessor/adagrad.cc"
#include <hwy/foreach_target.h>

#include "accessor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsekv::HWY_NAMESPACE {

void AdagradKernel(const Coefficients& coefficients, size_t dim, float* const* rows,
                   const float* const* gradients, size_t count) {
  const float rate = coefficients[0];
  const float eps = coefficients[1];
  for (size_t r = 0; r < count; ++r) {
    float* weights = rows[r];
    float* sums = weights + dim;
    const float* gradient = gradients[r];
    ForEachVector(dim, [&](auto d, size_t i) HWY_ATTR {
      const auto g = hn::LoadU(d, gradient + i);
      const auto sum = hn::MulAdd(g, g, hn::LoadU(d, sums + i));
      const auto step = hn::Div(g, hn::Add(hn::Sqrt(sum), hn::Set(d, eps)));
      hn::StoreU(sum, d, sums + i);
      hn::StoreU(hn::NegMulAdd(hn::Set(d, rate), step, hn::LoadU(d, weights + i)), d, weights + i);
    });
  }
}

HWY_INLINE float SumOfSquares(const float* values, size_t count) {
  const hn::ScalableTag<float> d;
  auto sums = hn::Zero(d);
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    const auto value = hn::LoadU(d, values + i);
    sums = hn::MulAdd(value, value, sums);
  }
  float sum = hn::GetLane(hn::SumOfLanes(d, sums));
  for (; i < count; ++i) sum += values[i] * values[i];
  return sum;
}

void RowwiseAdagradKernel(const Coefficients& coefficients, size_t dim, float* const* rows,
                          const float* const* gradients, size_t count) {
  const float rate = coefficients[0];
  const float eps = coefficients[1];
  for (size_t r = 0; r < count; ++r) {
    float* weights = rows[r];
    const float* gradient = gradients[r];
    const float sum = weights[dim] + SumOfSquares(gradient, dim) / static_cast<float>(dim);
    const float scale = rate / (std::sqrt(sum) + eps);
    weights[dim] = sum;
    ForEachVector(dim, [&](auto d, size_t i) HWY_ATTR {
      const auto g = hn::LoadU(d, gradient + i);
      hn::StoreU(hn::NegMulAdd(hn::Set(d, scale), g, hn::LoadU(d, weights + i)), d, weights + i);
    });
  }
}

}  // namespace sparsekv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsekv {

namespace {

HWY_EXPORT(AdagradKernel);
HWY_EXPORT(RowwiseAdagradKernel);

template <typename Settings>
Rule AdagradRule(const Settings& adagrad, uint32_t sums, Kernel kernel) {
  return {.state = {{"sum", sums, static_cast<float>(adagrad.initial_accumulator_value)}},
          .kernel = kernel,
          .coefficients = [adagrad](uint64_t step, std::optional<double> lr) {
            const double decay = 1 + static_cast<double>(step - 1) * adagrad.lr_decay;
            return Coefficients{static_cast<float>(lr.value_or(adagrad.lr) / decay),
                                static_cast<float>(adagrad.eps)};
          }};
}

}  // namespace

Rule MakeRule(const Adagrad& adagrad, const VariableSpec& spec) {
  return AdagradRule(adagrad, spec.dim,
                     [](auto... arguments) { HWY_DYNAMIC_DISPATCH(AdagradKernel)(arguments...); });
}

Rule MakeRule(const RowwiseAdagrad& adagrad, const VariableSpec& /*spec*/) {
  return AdagradRule(adagrad, 1, [](auto... arguments) {
    HWY_DYNAMIC_DISPATCH(RowwiseAdagradKernel)(arguments...);
  });
}

}  // namespace sparsekv
#endif
