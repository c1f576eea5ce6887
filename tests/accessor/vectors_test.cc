// Vector arithmetic and rounding, on every SIMD target. The optimizers' kernels are checked against
// PyTorch and NumPy in tests/python/test_kernels.py.
#include <hwy/targets.h>

#include <cmath>

#include "accessor/precision.h"
#include "accessor/vectors.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

void OnEveryTarget(const std::function<void()>& test) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Vectors, RoundAtRandomToANeighbourAndAlikeOnEveryTarget) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    std::optional<std::vector<Floats>> first;
    OnEveryTarget([&] {
      std::mt19937_64 random(1);
      std::vector<Floats> results;
      for (size_t dim = 1; dim <= 67; ++dim) {
        const Floats changes = RandomFloats(random, dim);
        std::vector<std::byte> stored(2 * dim);
        NarrowSums(dtype, Floats(dim, 6), changes.data(), {random()}, 0, 100, stored.data());
        Floats& sums = results.emplace_back(dim);
        Widen(dtype, stored.data(), sums);
        // The spacing of the type's values between 4 and 8.
        const double step = dtype == DType::kFloat16 ? 0x1p-8 : 0x1p-5;
        for (size_t i = 0; i < dim; ++i) ASSERT_LT(std::abs(sums[i] - 6.0 - changes[i]), step);
      }
      if (!first) first = results;
      EXPECT_EQ(results, *first);
    });
  }
}

TEST(Vectors, FindsOneBadValueAnywhere) {
  OnEveryTarget([] {
    Floats values(67, -3e38F);
    EXPECT_TRUE(AllFinite(values));
    for (float& value : values) {
      for (const float bad : {NAN, INFINITY, -INFINITY}) {
        value = bad;
        EXPECT_FALSE(AllFinite(values));
      }
      value = -0.0F;
    }
    EXPECT_TRUE(AllFinite(values));
  });
}

}  // namespace
}  // namespace sparsekv
