// Made-up keys and gradients, for measuring speed.
#pragma once

#include <random>
#include <vector>

#include "sparsekv/spec.h"

namespace sparsekv {

// Row numbers spread over all 64 bits, as hashed ids are.
inline Key KeyOfRow(uint64_t row) { return row * 0x9e3779b97f4a7c15; }

// Uniform in ±1, and the same on every call.
std::vector<float> RandomGradients(size_t count);

// Draws rows. That of rank r, from 0, comes in proportion to (r + 1) ^ -skew, so 0 is uniform.
class Traffic {
 public:
  static constexpr uint64_t kMaxRows = uint64_t{1} << 40;

  Traffic(uint64_t rows, double skew, uint64_t seed);

  uint64_t NextRank();
  // One to one. It keeps busy rows apart, as they would be in a table that grew by itself.
  uint64_t RowOfRank(uint64_t rank) const;
  Key NextKey() { return KeyOfRow(RowOfRank(NextRank())); }

 private:
  // Of x ^ -skew, from 1.
  double Integral(double x) const;

  uint64_t rows_;
  double skew_;
  double power_;  // 1 - skew, but never zero.
  std::uniform_real_distribution<double> area_;
  std::mt19937_64 random_;
};

}  // namespace sparsekv
