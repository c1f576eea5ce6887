#include "accessor/pooling.h"

#include <algorithm>

#include "accessor/vectors.h"
#include "base/bytes.h"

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

// `row_at` gives the address of each of the bags' rows.
template <typename RowAt>
HWY_INLINE void PoolRows(Bags bags, size_t dim, const RowAt& row_at, float* pooled, size_t stride) {
  for (size_t bag = 0; bag + 1 < bags.bounds.size(); ++bag, pooled += stride) {
    const float scale = ScaleOf(bags, bag);
    const int64_t begin = bags.bounds[bag];
    const int64_t end = bags.bounds[bag + 1];
    ForEachVector(dim, [&](auto d, size_t i) HWY_ATTR {
      auto sum = hn::Zero(d);
      for (int64_t row = begin; row < end; ++row)
        sum = hn::MulAdd(hn::Set(d, WeightOf(bags, row)), hn::LoadU(d, row_at(row) + i), sum);
      hn::StoreU(hn::Mul(sum, hn::Set(d, scale)), d, pooled + i);
    });
  }
}

void PoolKernel(const Bags& bags, const float* rows, float* pooled) {
  const size_t dim = bags.dim;
  PoolRows(bags, dim, [=](size_t row) HWY_ATTR { return rows + row * dim; }, pooled, dim);
}

void PoolDistinctKernel(const Bags& bags, std::span<const uint32_t> row_of, const float* rows,
                        float* outputs, size_t stride) {
  WithCommonDim(bags.dim, [=](auto dim) HWY_ATTR {
    const auto row_at = [=](size_t row) HWY_ATTR { return rows + size_t{row_of[row]} * dim; };
    if (!bags.bounds.empty()) return PoolRows(bags, dim, row_at, outputs, stride);
    for (size_t row = 0; row < row_of.size(); ++row)
      std::memcpy(outputs + row * stride, row_at(row), dim * sizeof(float));
  });
}

void SumGradientsKernel(const Bags& bags, std::span<const uint32_t> row_of, const float* gradients,
                        size_t stride, float* sums) {
  WithCommonDim(bags.dim, [=](auto dim) HWY_ATTR {
    // The product is rounded before it is added, as it is when RowGradients has stored it.
    const auto add = [=](size_t row, float factor, const float* gradient) HWY_ATTR {
      float* const sum = sums + size_t{row_of[row]} * dim;
      ForEachVector(dim, [=](auto d, size_t i) HWY_ATTR {
        const auto term = hn::Mul(hn::Set(d, factor), hn::LoadU(d, gradient + i));
        hn::StoreU(hn::Add(hn::LoadU(d, sum + i), term), d, sum + i);
      });
    };
    for (size_t row = 0; bags.bounds.empty() && row < row_of.size(); ++row)
      add(row, 1, gradients + row * stride);
    for (size_t bag = 0; bag + 1 < bags.bounds.size(); ++bag) {
      const float scale = ScaleOf(bags, bag);
      for (int64_t row = bags.bounds[bag], end = bags.bounds[bag + 1]; row < end; ++row)
        add(row, scale * WeightOf(bags, row), gradients + bag * stride);
    }
  });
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
  return CheckBags(bags, row_floats / bags.dim);
}

}  // namespace

HWY_EXPORT(PoolKernel);
HWY_EXPORT(PoolDistinctKernel);
HWY_EXPORT(SumGradientsKernel);
HWY_EXPORT(RowGradientsKernel);

Status CheckBags(const Bags& bags, size_t rows) {
  if (bags.bounds.empty() || bags.bounds.front() != 0 || !std::ranges::is_sorted(bags.bounds) ||
      static_cast<size_t>(bags.bounds.back()) != rows) {
    return InvalidArgument("bounds must start at 0, never fall, and end at the {} keys", rows);
  }
  if (bags.weights.empty() || bags.weights.size() == rows) return OkStatus();
  return InvalidArgument("got {} weights for {} keys", bags.weights.size(), rows);
}

void PoolDistinct(const Bags& bags, std::span<const uint32_t> row_of, const float* rows,
                  float* outputs, size_t stride) {
  HWY_DYNAMIC_DISPATCH(PoolDistinctKernel)(bags, row_of, rows, outputs, stride);
}

void SumGradients(const Bags& bags, std::span<const uint32_t> row_of, const float* gradients,
                  size_t stride, float* sums) {
  HWY_DYNAMIC_DISPATCH(SumGradientsKernel)(bags, row_of, gradients, stride, sums);
}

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
