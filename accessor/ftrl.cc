// The FTRL-Proximal optimizer.
#include "accessor/rule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "accessor/ftrl.cc"
#include <hwy/foreach_target.h>

#include "accessor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsekv::HWY_NAMESPACE {

// The usual formulas divide by the learning rate. Here they are multiplied through by it, so that a
// small rate cannot overflow the state, and changing the rate does not rescale the weights.
void FtrlKernel(const Coefficients& coefficients, size_t dim, std::span<const RowUpdate> rows) {
  const float rate = coefficients[0];
  const float l1 = coefficients[1];
  const float damping = coefficients[2];
  if (rate == 0) return;
  for (const RowUpdate row : rows) {
    ForEachVector(dim, [&](auto d, size_t i) HWY_ATTR {
      const auto g = hn::LoadU(d, row.gradient + i);
      const auto w = hn::LoadU(d, row.weights + i);
      const auto old_sum = hn::LoadU(d, row.state + dim + i);
      const auto sum = Capped(d, hn::MulAdd(g, g, old_sum));
      const auto root = hn::Sqrt(sum);
      const auto linear =
          hn::NegMulAdd(hn::Sub(root, hn::Sqrt(old_sum)), w,
                        hn::MulAdd(hn::Set(d, rate), g, hn::LoadU(d, row.state + i)));
      const auto within_l1 = Within(d, linear, -l1, l1);
      const auto divisor = hn::Add(root, hn::Set(d, damping));
      const auto next = hn::Div(hn::Sub(within_l1, linear), divisor);
      StoreIfFinite(d, linear, row.state + i);
      StoreIfFinite(d, sum, row.state + dim + i);
      StoreIfFinite(d, hn::IfThenElse(hn::Eq(divisor, hn::Zero(d)), w, next), row.weights + i);
    });
  }
}

}  // namespace sparsekv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsekv {

HWY_EXPORT(FtrlKernel);

Rule MakeRule(const FTRL& ftrl, RuleShape shape) {
  return {.state = {{"linear", shape.dim},
                    {"sum", shape.dim, static_cast<float>(ftrl.initial_accumulator_value)}},
          .kernel = SPARSEKV_KERNEL(FtrlKernel),
          .coefficients =
              [ftrl](uint64_t, double lr) {
                return CoefficientsOf(lr, lr * ftrl.l1, ftrl.beta + lr * ftrl.l2);
              },
          .reads_weights = true};
}

}  // namespace sparsekv
#endif
