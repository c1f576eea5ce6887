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

float DotKernel(const float* x, const float* y, size_t count) { return DotOf(x, y, count); }

void AddToKernel(float* sums, const float* terms, size_t count) {
  ForEachVector(count, [&](auto d, size_t i) HWY_ATTR {
    hn::StoreU(hn::Add(hn::LoadU(d, sums + i), hn::LoadU(d, terms + i)), d, sums + i);
  });
}

void CombineKernel(float a, const float* x, float b, const float* y, float* out, size_t count) {
  ForEachVector(count, [&](auto d, size_t i) HWY_ATTR {
    const auto second = hn::Mul(hn::Set(d, b), hn::LoadU(d, y + i));
    hn::StoreU(hn::MulAdd(hn::Set(d, a), hn::LoadU(d, x + i), second), d, out + i);
  });
}

void FillKernel(float* values, size_t count, float value) {
  ForEachVector(count,
                [&](auto d, size_t i) HWY_ATTR { hn::StoreU(hn::Set(d, value), d, values + i); });
}

void DivideKernel(float* values, size_t count, float divisor) {
  ForEachVector(count, [&](auto d, size_t i) HWY_ATTR {
    hn::StoreU(hn::Div(hn::LoadU(d, values + i), hn::Set(d, divisor)), d, values + i);
  });
}

void ClampKernel(float* values, size_t count, float low, float high) {
  ForEachVector(count, [&](auto d, size_t i) HWY_ATTR {
    hn::StoreU(Within(d, hn::LoadU(d, values + i), low, high), d, values + i);
  });
}

}  // namespace sparsekv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsekv {

HWY_EXPORT(AllFiniteKernel);
HWY_EXPORT(DotKernel);
HWY_EXPORT(AddToKernel);
HWY_EXPORT(CombineKernel);
HWY_EXPORT(FillKernel);
HWY_EXPORT(DivideKernel);
HWY_EXPORT(ClampKernel);

bool AllFinite(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(AllFiniteKernel)(values.data(), values.size());
}

float Dot(const float* x, const float* y, size_t count) {
  return HWY_DYNAMIC_DISPATCH(DotKernel)(x, y, count);
}

void AddTo(float* sums, const float* terms, size_t count) {
  HWY_DYNAMIC_DISPATCH(AddToKernel)(sums, terms, count);
}

void Combine(float a, const float* x, float b, const float* y, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(CombineKernel)(a, x, b, y, out.data(), out.size());
}

void Fill(std::span<float> values, float value) {
  HWY_DYNAMIC_DISPATCH(FillKernel)(values.data(), values.size(), value);
}

void Divide(std::span<float> values, float divisor) {
  HWY_DYNAMIC_DISPATCH(DivideKernel)(values.data(), values.size(), divisor);
}

void Clamp(std::span<float> values, float low, float high) {
  HWY_DYNAMIC_DISPATCH(ClampKernel)(values.data(), values.size(), low, high);
}

void Saturate(std::span<float> values) {
  Clamp(values, hwy::LowestValue<float>(), hwy::HighestValue<float>());
}

}  // namespace sparsekv
#endif
