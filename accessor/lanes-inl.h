// SIMD helpers that the kernels share. Highway includes this file once for each vector target.
#if defined(SPARSEKV_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSEKV_LANES_INL_H
#undef SPARSEKV_LANES_INL_H
#else
#define SPARSEKV_LANES_INL_H
#endif

#include <hwy/highway.h>

#include <cmath>

HWY_BEFORE_NAMESPACE();
namespace sparsekv::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Calls body(tag, i) over [0, count): whole vectors first, then one lane at a time.
template <typename Body>
HWY_INLINE void ForEachVector(size_t count, const Body& body) {
  const hn::ScalableTag<float> wide;
  const size_t whole = count - count % hn::Lanes(wide);
  for (size_t i = 0; i < whole; i += hn::Lanes(wide)) body(wide, i);
  for (size_t i = whole; i < count; ++i) body(hn::CappedTag<float, 1>(), i);
}

// Stores `value` in the lanes where it is finite, and keeps the old value in the others. Even
// finite gradients can overflow weights or state, and an infinity would soon turn a row into NaN.
template <typename D>
HWY_INLINE void StoreIfFinite(D d, hn::Vec<D> value, float* place) {
  hn::StoreU(hn::IfThenElse(hn::IsFinite(value), value, hn::LoadU(d, place)), d, place);
}

HWY_INLINE void StoreIfFinite(float value, float* place) {
  if (std::isfinite(value)) *place = value;
}

// weights -= rate * step
template <typename D>
HWY_INLINE void Descend(D d, float rate, hn::Vec<D> step, float* weights) {
  StoreIfFinite(d, hn::NegMulAdd(hn::Set(d, rate), step, hn::LoadU(d, weights)), weights);
}

HWY_INLINE void DescendAll(float rate, const float* steps, float* weights, size_t count) {
  ForEachVector(count, [&](auto d, size_t i)
                           HWY_ATTR { Descend(d, rate, hn::LoadU(d, steps + i), weights + i); });
}

// Clamps `value` to [low, high]. NaN becomes `low`.
template <typename D>
HWY_INLINE hn::Vec<D> Within(D d, hn::Vec<D> value, float low, float high) {
  return hn::Min(hn::IfThenElse(hn::Ge(value, hn::Set(d, low)), value, hn::Set(d, low)),
                 hn::Set(d, high));
}

// Caps a square at the largest float, since infinity would turn into NaN at the next step.
template <typename D>
HWY_INLINE hn::Vec<D> Capped(D d, hn::Vec<D> square) {
  return hn::Min(square, hn::Set(d, hwy::HighestValue<float>()));
}

// Updates a moving average: average + gain * (value - average).
template <typename D>
HWY_INLINE hn::Vec<D> Approach(D d, hn::Vec<D> average, hn::Vec<D> value, float gain) {
  return hn::MulAdd(hn::Sub(value, average), hn::Set(d, gain), average);
}

HWY_INLINE float DotOf(const float* x, const float* y, size_t count) {
  const hn::ScalableTag<float> d;
  auto sums = hn::Zero(d);
  const size_t whole = count - count % hn::Lanes(d);
  for (size_t i = 0; i < whole; i += hn::Lanes(d))
    sums = hn::MulAdd(hn::LoadU(d, x + i), hn::LoadU(d, y + i), sums);
  float sum = hn::GetLane(hn::SumOfLanes(d, sums));
  for (size_t i = whole; i < count; ++i) sum += x[i] * y[i];
  return sum;
}

HWY_INLINE float MeanSquare(const float* values, size_t count) {
  return DotOf(values, values, count) / static_cast<float>(count);
}

}  // namespace sparsekv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
