// This file uses no fused multiply-add and no approximate instruction, so that all vector targets
// give the same bits.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "accessor/precision.h"
#include "base/bytes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "accessor/precision.cc"
#include <hwy/foreach_target.h>

#include "accessor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsekv::HWY_NAMESPACE {

// The spacing of Half's values at the magnitude of `value`. For bfloat16 it never goes below the
// smallest normal float, since arithmetic on subnormal numbers is slow.
template <typename Half, typename D>
HWY_INLINE hn::Vec<D> GapAt(D d, hn::Vec<D> value) {
  constexpr bool kBFloat16 = std::is_same_v<Half, hwy::bfloat16_t>;
  const auto power_of_two = hn::And(value, hn::Set(d, std::numeric_limits<float>::infinity()));
  return hn::Max(hn::Mul(power_of_two, hn::Set(d, kBFloat16 ? 0x1p-7F : 0x1p-10F)),
                 hn::Set(d, kBFloat16 ? 0x1p-126F : 0x1p-24F));
}

// Half must represent `value` exactly.
template <typename Half, typename D>
HWY_INLINE void StoreExact(D d, hn::Vec<D> value, Half* out) {
  const hn::Rebind<Half, D> half;
  // Without F16C, Highway 1.0 converts a single subnormal float16 wrongly. So convert by hand:
  // scaling by 2^-112 gives the float32 the exponent bias of a float16.
  constexpr bool kEmulated = HWY_TARGET == HWY_SSE4 || HWY_TARGET == HWY_SSSE3;
  if constexpr (kEmulated && std::is_same_v<Half, hwy::float16_t>) {
    const hn::RebindToSigned<D> ints;
    const hn::Rebind<uint16_t, D> shorts;
    const auto scaled = hn::BitCast(ints, hn::Mul(hn::Abs(value), hn::Set(d, 0x1p-112F)));
    const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(ints, value)), hn::Set(ints, 0x8000));
    hn::StoreU(hn::BitCast(half, hn::DemoteTo(shorts, hn::Or(sign, hn::ShiftRight<13>(scaled)))),
               half, out);
  } else {
    hn::StoreU(hn::DemoteTo(half, value), half, out);
  }
}

// Random numbers in [0, 1) for the weights from index `i`, mixed by MurmurHash3's finalizer.
template <typename D>
HWY_INLINE hn::Vec<D> Draw(D d, Dither dither, size_t i) {
  const hn::RebindToUnsigned<D> u;
  const auto mix = [u](auto x, uint32_t factor) HWY_ATTR { return hn::Mul(x, hn::Set(u, factor)); };
  auto x = mix(hn::Iota(u, dither.first_column + i), 0x9e3779b9);
  x = hn::Add(x, hn::Set(u, static_cast<uint32_t>(dither.bits)));
  x = mix(hn::Xor(x, hn::ShiftRight<16>(x)), 0x85ebca6b);
  x = hn::Xor(x, hn::Set(u, static_cast<uint32_t>(dither.bits >> 32)));
  x = mix(hn::Xor(x, hn::ShiftRight<13>(x)), 0xc2b2ae35);
  x = hn::ShiftRight<8>(hn::Xor(x, hn::ShiftRight<16>(x)));
  return hn::Mul(hn::ConvertTo(d, hn::BitCast(hn::RebindToSigned<D>(), x)), hn::Set(d, 0x1p-24F));
}

template <typename Half>
void WidenFrom(const Half* stored, std::span<float> out) {
  ForEachVector(out.size(), [&](auto d, size_t i) HWY_ATTR {
    const hn::Rebind<Half, decltype(d)> half;
    hn::StoreU(hn::PromoteTo(d, hn::LoadU(half, stored + i)), d, &out[i]);
  });
}

template <typename Half>
void NarrowTo(std::span<const float> values, float largest, Half* out) {
  ForEachVector(values.size(), [&](auto d, size_t i) HWY_ATTR {
    const auto value = Within(d, hn::LoadU(d, &values[i]), -largest, largest);
    const auto gap = GapAt<Half>(d, value);
    // Adding and taking away 2^23 rounds to a whole number.
    const auto large = hn::Set(d, 0x1p23F);
    const auto gaps = hn::Sub(hn::Add(hn::Div(hn::Abs(value), gap), large), large);
    StoreExact(d, hn::CopySign(hn::Mul(gaps, gap), value), out + i);
  });
}

template <typename Half>
void NarrowSumsTo(std::span<const float> values, const float* changes, Dither dither, float low,
                  float high, Half* out) {
  ForEachVector(values.size(), [&](auto d, size_t i) HWY_ATTR {
    const auto value = hn::LoadU(d, &values[i]);
    const auto change = hn::LoadU(d, changes + i);
    const auto unbounded = hn::Add(value, change);
    const auto sum = Within(d, unbounded, low, high);
    // The part of a small change that the float32 sum rounded away. Ignoring it would repeat the
    // same error at every step.
    const auto lost =
        hn::IfThenElseZero(hn::Eq(sum, unbounded), hn::Sub(change, hn::Sub(sum, value)));
    const auto gap = GapAt<Half>(d, sum);
    const auto gaps = hn::Div(sum, gap);
    const auto below = hn::Floor(gaps);
    const auto fraction = hn::Add(hn::Sub(gaps, below), hn::Div(lost, gap));
    const auto chosen = hn::Add(below, hn::Floor(hn::Add(fraction, Draw(d, dither, i))));
    // Vector targets disagree on whether Floor gives -0 or 0. Adding zero turns both into 0.
    StoreExact(d, Within(d, hn::Add(hn::Mul(chosen, gap), hn::Zero(d)), low, high), out + i);
  });
}

void WidenInt8Kernel(const std::byte* stored, size_t dim, std::span<float> out) {
  for (size_t first = 0; first < out.size(); first += dim) {
    const auto scale = LoadUnaligned<float>(stored + ScaleOffset(dim));
    const auto* const steps = reinterpret_cast<const int8_t*>(stored);
    float* const row = &out[first];
    ForEachVector(dim, [=](auto d, size_t i) HWY_ATTR {
      const hn::Rebind<int8_t, decltype(d)> bytes;
      const auto whole =
          hn::PromoteTo(hn::RebindToSigned<decltype(d)>(), hn::LoadU(bytes, steps + i));
      hn::StoreU(hn::Mul(hn::ConvertTo(d, whole), hn::Set(d, scale)), d, row + i);
    });
    stored += StoredBytes(DType::kInt8, dim);
  }
}

void WidenKernel(DType dtype, const std::byte* stored, std::span<float> out) {
  if (dtype == DType::kFloat16)
    return WidenFrom(reinterpret_cast<const hwy::float16_t*>(stored), out);
  WidenFrom(reinterpret_cast<const hwy::bfloat16_t*>(stored), out);
}

void NarrowKernel(DType dtype, std::span<const float> values, std::byte* out) {
  const float largest = LargestValue(dtype);
  if (dtype == DType::kFloat16)
    return NarrowTo(values, largest, reinterpret_cast<hwy::float16_t*>(out));
  NarrowTo(values, largest, reinterpret_cast<hwy::bfloat16_t*>(out));
}

void NarrowSumsKernel(DType dtype, std::span<const float> values, const float* changes,
                      Dither dither, float low, float high, std::byte* out) {
  if (dtype == DType::kFloat16)
    return NarrowSumsTo(values, changes, dither, low, high, reinterpret_cast<hwy::float16_t*>(out));
  NarrowSumsTo(values, changes, dither, low, high, reinterpret_cast<hwy::bfloat16_t*>(out));
}

}  // namespace sparsekv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsekv {

namespace {

// The largest weight becomes 127 or -127, so no weight moves by more than 1/254 of that one.
void NarrowToInt8(std::span<const float> values, std::byte* out) {
  constexpr float kMostSteps = 127;
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  float scale = largest / kMostSteps;
  if (std::isinf(scale * kMostSteps)) scale = std::nextafter(scale, 0.0F);
  std::memset(out, 0, ScaleOffset(values.size()));
  for (size_t i = 0; scale != 0 && i < values.size(); ++i) {
    const float steps = std::clamp(std::rint(values[i] / scale), -kMostSteps, kMostSteps);
    StoreUnaligned(out + i, static_cast<int8_t>(steps));
  }
  StoreUnaligned(out + ScaleOffset(values.size()), scale);
}

}  // namespace

HWY_EXPORT(WidenInt8Kernel);
HWY_EXPORT(WidenKernel);
HWY_EXPORT(NarrowKernel);
HWY_EXPORT(NarrowSumsKernel);

float LargestValue(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kInt8) return std::numeric_limits<float>::max();
  return dtype == DType::kFloat16 ? 65504 : 0x1.fep127F;
}

void Widen(DType dtype, const std::byte* stored, std::span<float> out) {
  WidenRows(dtype, stored, out.size(), out);
}

void WidenRows(DType dtype, const std::byte* stored, size_t dim, std::span<float> out) {
  if (dtype == DType::kInt8) return HWY_DYNAMIC_DISPATCH(WidenInt8Kernel)(stored, dim, out);
  if (dtype != DType::kFloat32) return HWY_DYNAMIC_DISPATCH(WidenKernel)(dtype, stored, out);
  if (!out.empty()) std::memcpy(out.data(), stored, out.size_bytes());
}

void Narrow(DType dtype, std::span<const float> values, std::byte* out) {
  if (dtype == DType::kInt8) return NarrowToInt8(values, out);
  if (dtype != DType::kFloat32) return HWY_DYNAMIC_DISPATCH(NarrowKernel)(dtype, values, out);
  if (!values.empty()) std::memcpy(out, values.data(), values.size_bytes());
}

void NarrowSums(DType dtype, std::span<const float> values, const float* changes, Dither dither,
                float low, float high, std::byte* out) {
  HWY_DYNAMIC_DISPATCH(NarrowSumsKernel)(dtype, values, changes, dither, low, high, out);
}

}  // namespace sparsekv
#endif
