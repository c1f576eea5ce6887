#include "accessor/vectors.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "accessor/vectors.cc"
#include <hwy/foreach_target.h>

#include "accessor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsekv::HWY_NAMESPACE {

bool AllFiniteKernel(const float* values, size_t count) {
  // x - x is +0, with no bit set, unless x is infinite or NaN.
  const hn::ScalableTag<float> d;
  auto bits = hn::Zero(d);
  size_t i = 0;
  for (; i + 2 * hn::Lanes(d) <= count; i += 2 * hn::Lanes(d)) {
    const auto a = hn::LoadU(d, values + i);
    const auto b = hn::LoadU(d, values + i + hn::Lanes(d));
    bits = hn::Or(bits, hn::Or(hn::Sub(a, a), hn::Sub(b, b)));
  }
  bool finite = hn::AllTrue(d, hn::Eq(bits, hn::Zero(d)));
  for (; i < count; ++i) finite &= std::isfinite(values[i]);
  return finite;
}

void AddToKernel(float* sums, const float* terms, size_t count) {
  ForEachVector(count, [&](auto d, size_t i) HWY_ATTR {
    hn::StoreU(hn::Add(hn::LoadU(d, sums + i), hn::LoadU(d, terms + i)), d, sums + i);
  });
}

}  // namespace sparsekv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsekv {

HWY_EXPORT(AllFiniteKernel);
HWY_EXPORT(AddToKernel);

bool AllFinite(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(AllFiniteKernel)(values.data(), values.size());
}

void AddTo(float* sums, const float* terms, size_t count) {
  HWY_DYNAMIC_DISPATCH(AddToKernel)(sums, terms, count);
}

}  // namespace sparsekv
#endif
