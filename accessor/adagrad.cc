// Adagrad with one sum for each weight or for each row, in PyTorch's and PaddlePaddle's variants.
#include <cmath>

#include "accessor/rule.h"
#include "base/bytes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "accessor/adagrad.cc"
#include <hwy/foreach_target.h>

#include "accessor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsekv::HWY_NAMESPACE {

void AdagradKernel(const Coefficients& coefficients, size_t dim, std::span<const RowUpdate> rows) {
  const float rate = coefficients[0];
  const float eps = coefficients[1];
  for (const RowUpdate row : rows) {
    ForEachVector(dim, [&](auto d, size_t i) HWY_ATTR {
      const auto g = hn::LoadU(d, row.gradient + i);
      const auto sum = hn::MulAdd(g, g, hn::LoadU(d, row.state + i));
      StoreIfFinite(d, sum, row.state + i);
      Descend(d, rate, hn::Div(g, hn::Add(hn::Sqrt(sum), hn::Set(d, eps))), row.weights + i);
    });
  }
}

void RowwiseAdagradKernel(const Coefficients& coefficients, size_t dim,
                          std::span<const RowUpdate> rows) {
  const float rate = coefficients[0];
  const float eps = coefficients[1];
  WithCommonDim(dim, [=](auto width) HWY_ATTR {
    for (const RowUpdate row : rows) {
      const float sum = *row.state + MeanSquare(row.gradient, width);
      StoreIfFinite(sum, row.state);
      DescendAll(rate / (std::sqrt(sum) + eps), row.gradient, row.weights, width);
    }
  });
}

// The next two kernels scale the step by the sum of squares from before this push, as PaddlePaddle
// does.

void PaddleAdagradKernel(const Coefficients& coefficients, size_t dim,
                         std::span<const RowUpdate> rows) {
  const float rate = coefficients[0];
  const float initial = coefficients[1];
  for (const RowUpdate row : rows) {
    DescendAll(rate * std::sqrt(initial / (initial + *row.state)), row.gradient, row.weights, dim);
    StoreIfFinite(*row.state + MeanSquare(row.gradient, dim), row.state);
  }
}

void PaddleStdAdagradKernel(const Coefficients& coefficients, size_t dim,
                            std::span<const RowUpdate> rows) {
  const float rate = coefficients[0];
  const float initial = coefficients[1];
  for (const RowUpdate row : rows) {
    ForEachVector(dim, [&](auto d, size_t i) HWY_ATTR {
      const auto g = hn::LoadU(d, row.gradient + i);
      const auto sum = hn::LoadU(d, row.state + i);
      const auto ratio = hn::Div(hn::Set(d, initial), hn::Add(hn::Set(d, initial), sum));
      Descend(d, rate, hn::Mul(g, hn::Sqrt(ratio)), row.weights + i);
      StoreIfFinite(d, hn::MulAdd(g, g, sum), row.state + i);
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
HWY_EXPORT(PaddleAdagradKernel);
HWY_EXPORT(PaddleStdAdagradKernel);

template <typename Settings>
Rule AdagradRule(const Settings& adagrad, uint32_t sums, Kernel kernel, Rule::Suits suits) {
  return {.state = {{"sum", sums, static_cast<float>(adagrad.initial_accumulator_value)}},
          .kernel = kernel,
          .coefficients =
              [adagrad](uint64_t step, double lr) {
                const double decay = 1 + static_cast<double>(step - 1) * adagrad.lr_decay;
                return CoefficientsOf(lr / decay, adagrad.eps);
              },
          .suits = suits};
}

Rule PaddleRule(uint32_t sums, Kernel kernel, double constant) {
  return {.state = {{"g2sum", sums}},
          .kernel = kernel,
          .coefficients = [constant](uint64_t, double lr) { return CoefficientsOf(lr, constant); },
          .suits = Rule::Suits::kSparse,
          .divides_by_show = true};
}

}  // namespace

Rule MakeRule(const Adagrad& adagrad, RuleShape shape) {
  return AdagradRule(adagrad, shape.dim, SPARSEKV_KERNEL(AdagradKernel), Rule::Suits::kAny);
}

Rule MakeRule(const RowwiseAdagrad& adagrad, RuleShape /*shape*/) {
  return AdagradRule(adagrad, 1, SPARSEKV_KERNEL(RowwiseAdagradKernel), Rule::Suits::kSparse);
}

Rule MakeRule(const PaddleAdagrad& adagrad, RuleShape /*shape*/) {
  return PaddleRule(1, SPARSEKV_KERNEL(PaddleAdagradKernel), adagrad.initial_g2sum);
}

Rule MakeRule(const PaddleStdAdagrad& adagrad, RuleShape shape) {
  return PaddleRule(shape.dim, SPARSEKV_KERNEL(PaddleStdAdagradKernel), adagrad.initial_g2sum);
}

Rule MakeRule(const PaddleAdagradV2& /*adagrad*/, RuleShape /*shape*/) {
  constexpr double kEps = 1e-8;
  return PaddleRule(1, SPARSEKV_KERNEL(RowwiseAdagradKernel), kEps);
}

}  // namespace sparsekv
#endif
