#include "tools/bench/traffic.h"

#include <algorithm>
#include <cmath>

namespace sparsekv {

std::vector<float> RandomGradients(size_t count) {
  std::mt19937_64 random(2);
  std::vector<float> gradients(count);
  for (float& value : gradients) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return gradients;
}

Traffic::Traffic(uint64_t rows, double skew, uint64_t seed)
    : rows_(rows),
      skew_(skew),
      power_(skew == 1 ? 1e-12 : 1 - skew),
      area_(Integral(1.5) - 1, Integral(static_cast<double>(rows) + 0.5)),
      random_(seed) {}

double Traffic::Integral(double x) const { return std::expm1(power_ * std::log(x)) / power_; }

// Rejection-inversion sampling, which is exact and needs no table. absl::Zipf will not do, since it
// needs a skew above 1.
uint64_t Traffic::NextRank() {
  if (skew_ == 0) return random_() % rows_;
  for (;;) {
    const double area = area_(random_);
    const double place = std::clamp(std::round(std::exp(std::log1p(area * power_) / power_)), 1.0,
                                    static_cast<double>(rows_));
    if (area >= Integral(place + 0.5) - std::pow(place, -skew_))
      return static_cast<uint64_t>(place) - 1;
  }
}

uint64_t Traffic::RowOfRank(uint64_t rank) const {
  constexpr uint64_t kPrime = 0x9e3779b97f4a7c55;
  return static_cast<uint64_t>(__uint128_t{rank} * kPrime % rows_);
}

}  // namespace sparsekv
