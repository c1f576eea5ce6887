#include "accessor/pooling.h"

#include <algorithm>

#include "accessor/vectors.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "accessor/pooling.cc"
#include <hwy/foreach_target.h>

#include "accessor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsekv::HWY_NAMESPACE {

HWY_INLINE float WeightOf(const Bags& bags, size_t row) {
  return bags.weights.empty() ? 1 : bags.weights[row];
}

HWY_INLINE float ScaleOf(const Bags& bags, size_t bag) {
  const int64_t size = bags.bounds[bag + 1] - bags.bounds[bag];
  return bags.mean && size > 0 ? 1 / static_cast<float>(size) : 1;
}

void PoolKernel(const Bags& bags, const float* rows, float* pooled) {
  for (size_t bag = 0; bag + 1 < bags.bounds.size(); ++bag, pooled += bags.dim) {
    const float scale = ScaleOf(bags, bag);
    ForEachVector(bags.dim, [&](auto d, size_t i) HWY_ATTR {
      auto sum = hn::Zero(d);
      for (int64_t row = bags.bounds[bag]; row < bags.bounds[bag + 1]; ++row) {
        sum = hn::MulAdd(hn::Set(d, WeightOf(bags, row)), hn::LoadU(d, rows + row * bags.dim + i),
                         sum);
      }
      hn::StoreU(hn::Mul(sum, hn::Set(d, scale)), d, pooled + i);
    });
  }
}

void RowGradientsKernel(const Bags& bags, const float* pooled, float* rows) {
  for (size_t bag = 0; bag + 1 < bags.bounds.size(); ++bag, pooled += bags.dim) {
    const float scale = ScaleOf(bags, bag);
    for (int64_t row = bags.bounds[bag]; row < bags.bounds[bag + 1]; ++row) {
      const float factor = scale * WeightOf(bags, row);
      ForEachVector(bags.dim, [&](auto d, size_t i) HWY_ATTR {
        hn::StoreU(hn::Mul(hn::Set(d, factor), hn::LoadU(d, pooled + i)), d,
                   rows + row * bags.dim + i);
      });
    }
  }
}

}  // namespace sparsekv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsekv {
namespace {

Status CheckSizes(const Bags& bags, size_t row_floats, size_t pooled_floats) {
  if (bags.dim == 0 || bags.bounds.empty() || row_floats % bags.dim != 0 ||
      pooled_floats != (bags.bounds.size() - 1) * bags.dim) {
    return InvalidArgument("the arrays do not fit {} offsets and a dim of {}", bags.bounds.size(),
                           bags.dim);
  }
  const size_t rows = row_floats / bags.dim;
  if (bags.bounds.front() != 0 || !std::ranges::is_sorted(bags.bounds) ||
      static_cast<size_t>(bags.bounds.back()) != rows) {
    return InvalidArgument("offsets must start at 0, never fall, and stay within the {} keys",
                           rows);
  }
  if (bags.weights.empty() || bags.weights.size() == rows) return OkStatus();
  return InvalidArgument("got {} weights for {} keys", bags.weights.size(), rows);
}

}  // namespace

HWY_EXPORT(PoolKernel);
HWY_EXPORT(RowGradientsKernel);

Status Pool(const Bags& bags, std::span<const float> rows, std::span<float> pooled) {
  RETURN_IF_ERROR(CheckSizes(bags, rows.size(), pooled.size()));
  HWY_DYNAMIC_DISPATCH(PoolKernel)(bags, rows.data(), pooled.data());
  return OkStatus();
}

Status RowGradients(const Bags& bags, std::span<const float> pooled_gradients,
                    std::span<float> row_gradients) {
  RETURN_IF_ERROR(CheckSizes(bags, row_gradients.size(), pooled_gradients.size()));
  HWY_DYNAMIC_DISPATCH(RowGradientsKernel)(bags, pooled_gradients.data(), row_gradients.data());
  return OkStatus();
}

Status WeightGradients(const Bags& bags, std::span<const float> rows,
                       std::span<const float> pooled_gradients, std::span<float> weight_gradients) {
  RETURN_IF_ERROR(CheckSizes(bags, rows.size(), pooled_gradients.size()));
  RETURN_IF_ERROR(CheckSizes(bags, weight_gradients.size() * bags.dim, pooled_gradients.size()));
  for (size_t bag = 0; bag + 1 < bags.bounds.size(); ++bag) {
    const std::span<const float> gradient = pooled_gradients.subspan(bag * bags.dim, bags.dim);
    for (int64_t row = bags.bounds[bag]; row < bags.bounds[bag + 1]; ++row) {
      weight_gradients[row] = Dot(gradient.data(), &rows[row * bags.dim], bags.dim);
    }
  }
  return OkStatus();
}

}  // namespace sparsekv
#endif
