// Gradient descent, plain and with momentum.
#include "accessor/rule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "accessor/sgd.cc"
#include <hwy/foreach_target.h>

#include "accessor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsekv::HWY_NAMESPACE {

void SgdKernel(const Coefficients& coefficients, size_t dim, std::span<const RowUpdate> rows) {
  const float rate = coefficients[0];
  for (const RowUpdate row : rows) DescendAll(rate, row.gradient, row.weights, dim);
}

void MomentumKernel(const Coefficients& coefficients, size_t dim, std::span<const RowUpdate> rows) {
  const float rate = coefficients[0];
  const float momentum = coefficients[1];
  const float gain = coefficients[2];
  const bool nesterov = coefficients[3] != 0;
  for (const RowUpdate row : rows) {
    ForEachVector(dim, [&](auto d, size_t i) HWY_ATTR {
      const auto g = hn::LoadU(d, row.gradient + i);
      const auto buffer = hn::MulAdd(hn::Set(d, momentum), hn::LoadU(d, row.state + i),
                                     hn::Mul(hn::Set(d, gain), g));
      StoreIfFinite(d, buffer, row.state + i);
      Descend(d, rate, nesterov ? hn::MulAdd(hn::Set(d, momentum), buffer, g) : buffer,
              row.weights + i);
    });
  }
}

}  // namespace sparsekv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsekv {

HWY_EXPORT(SgdKernel);
HWY_EXPORT(MomentumKernel);

Rule MakeRule(const SGD& sgd, RuleShape shape) {
  const auto coefficients = [sgd](uint64_t step, double lr) {
    // PyTorch does not dampen the first step.
    return CoefficientsOf(lr, sgd.momentum, step == 1 ? 1 : 1 - sgd.dampening, sgd.nesterov);
  };
  if (sgd.momentum == 0)
    return {.kernel = SPARSEKV_KERNEL(SgdKernel), .coefficients = coefficients};
  return {{{"momentum_buffer", shape.dim}}, SPARSEKV_KERNEL(MomentumKernel), coefficients};
}

}  // namespace sparsekv
#endif
