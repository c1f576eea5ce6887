// The loop that every kernel shares. Highway includes this once for each vector target.
#if defined(SPARSEKV_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSEKV_LANES_INL_H
#undef SPARSEKV_LANES_INL_H
#else
#define SPARSEKV_LANES_INL_H
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sparsekv::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Calls body(tag, i) over [0, count): whole vectors first, then one lane at a time.
template <typename Body>
HWY_INLINE void ForEachVector(size_t count, const Body& body) {
  const hn::ScalableTag<float> wide;
  size_t i = 0;
  for (; i + hn::Lanes(wide) <= count; i += hn::Lanes(wide)) body(wide, i);
  for (; i < count; ++i) body(hn::CappedTag<float, 1>(), i);
}

}  // namespace sparsekv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
