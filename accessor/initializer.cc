// Only operations that IEEE 754 defines exactly appear here: no libm, and the build turns off
// fused multiply-add contraction.
#include "accessor/initializer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace sparsekv {
namespace {

// The SplitMix64 sequence, started from the seed and the key.
class RowRandom {
 public:
  RowRandom(uint64_t seed, Key key) : state_(XXH3_64bits_withSeed(&key, sizeof key, seed)) {}

  // In [0, 1).
  double Next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return static_cast<double>(static_cast<int64_t>((bits ^ (bits >> 31)) >> 11)) * 0x1p-53;
  }

 private:
  uint64_t state_;
};

// The natural logarithm of a positive x that is not subnormal, to about 1e-11. With x = m 2^e, ln m
// = 2 atanh((m - 1) / (m + 1)).
double Log(double x) {
  const auto exponent =
      static_cast<int64_t>(std::bit_cast<uint64_t>(x * std::numbers::sqrt2) >> 52) - 1023;
  const double m = x * std::bit_cast<double>(static_cast<uint64_t>(1023 - exponent) << 52);
  const double t = (m - 1) / (m + 1);
  double series = 0;
  for (const double term : {1. / 11, 1. / 9, 1. / 7, 1. / 5, 1. / 3, 1.})
    series = series * (t * t) + term;
  return 2 * t * series + static_cast<double>(exponent) * std::numbers::ln2;
}

// Marsaglia's polar method, skipping draws more than `limit` deviations out.
void FillNormal(double mean, double deviation, double limit, RowRandom random,
                std::span<float> out) {
  size_t filled = 0;
  while (filled < out.size()) {
    const double u = 2 * random.Next() - 1;
    const double v = 2 * random.Next() - 1;
    const double radius = u * u + v * v;
    if (radius >= 1 || radius == 0) continue;
    const double scale = std::sqrt(-2 * Log(radius) / radius);
    for (const double draw : {u * scale, v * scale}) {
      if (filled < out.size() && std::abs(draw) <= limit) {
        out[filled++] = static_cast<float>(mean + deviation * draw);
      }
    }
  }
}

void Fill(const Constant& constant, RowRandom /*random*/, std::span<float> out) {
  std::fill(out.begin(), out.end(), static_cast<float>(constant.value));
}

void Fill(const Uniform& uniform, RowRandom random, std::span<float> out) {
  const double width = uniform.high - uniform.low;
  for (float& weight : out) weight = static_cast<float>(uniform.low + width * random.Next());
}

void Fill(const Normal& normal, RowRandom random, std::span<float> out) {
  FillNormal(normal.mean, normal.std, std::numeric_limits<double>::infinity(), random, out);
}

void Fill(const TruncatedNormal& normal, RowRandom random, std::span<float> out) {
  FillNormal(normal.mean, normal.std, 2, random, out);
}

}  // namespace

void FirstWeights(const Initializer& initializer, uint64_t seed, Key key, std::span<float> out) {
  std::visit([&](const auto& chosen) { Fill(chosen, RowRandom(seed, key), out); }, initializer);
}

}  // namespace sparsekv
