#include "accessor/rule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "accessor/sgd.cc"
#include <hwy/foreach_target.h>

#include "accessor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsekv::HWY_NAMESPACE {

void SgdKernel(const Coefficients& coefficients, size_t dim, float* const* rows,
               const float* const* gradients, size_t count) {
  const float rate = coefficients[0];
  for (size_t r = 0; r < count; ++r) {
    float* weights = rows[r];
    const float* gradient = gradients[r];
    ForEachVector(dim, [&](auto d, size_t i) HWY_ATTR {
      const auto g = hn::LoadU(d, gradient + i);
      hn::StoreU(hn::NegMulAdd(hn::Set(d, rate), g, hn::LoadU(d, weights + i)), d, weights + i);
    });
  }
}

}  // namespace sparsekv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsekv {

HWY_EXPORT(SgdKernel);

Rule MakeRule(const SGD& sgd, const VariableSpec& /*spec*/) {
  return {.kernel = [](auto... arguments) { HWY_DYNAMIC_DISPATCH(SgdKernel)(arguments...); },
          .coefficients =
              [sgd](uint64_t, std::optional<double> lr) {
                return Coefficients{static_cast<float>(lr.value_or(sgd.lr))};
              }};
}

}  // namespace sparsekv
#endif
