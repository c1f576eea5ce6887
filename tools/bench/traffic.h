// Made-up keys and gradients, for measuring speed.
#pragma once

#include <random>
#include <vector>

#include "sparsekv/spec.h"

namespace sparsekv {

// Spreads row numbers over all 64 bits, as hashed ids are spread.
inline Key KeyOfRow(uint64_t row) { return row * 0x9e3779b97f4a7c15; }

// Values uniform in [-1, 1). Every call returns the same sequence.
std::vector<float> RandomGradients(size_t count);

// Draws keys from a Zipf distribution. The row of popularity rank r, counted from 0, is drawn in
// proportion to (r + 1) ^ -skew. A skew of 0 is uniform.
class Traffic {
 public:
  static constexpr uint64_t kMaxRows = uint64_t{1} << 40;

  Traffic(uint64_t rows, double skew, uint64_t seed);

  uint64_t NextRank();
  // A permutation of the rows. It scatters the popular ones, as they would be scattered in a real
  // table.
  uint64_t RowOfRank(uint64_t rank) const;
  Key NextKey() { return KeyOfRow(RowOfRank(NextRank())); }

 private:
  // The integral of t ^ -skew for t from 1 to x.
  double Integral(double x) const;

  uint64_t rows_;
  double skew_;
  double power_;  // 1 - skew, but never zero.
  std::uniform_real_distribution<double> area_;
  std::mt19937_64 random_;
};

}  // namespace sparsekv
