#include "accessor/updater.h"

#include "accessor/scratch.h"
#include "accessor/vectors.h"

namespace sparsekv {
namespace {

float Nearest(DType dtype, double value) {
  auto rounded = static_cast<float>(value);
  alignas(float) std::array<std::byte, sizeof(float)> stored{};
  Narrow(dtype, {&rounded, 1}, stored.data());
  Widen(dtype, stored.data(), {&rounded, 1});
  return rounded;
}

}  // namespace

Updater::Updater(const Optimizer& optimizer, RuleShape shape, DType dtype)
    : rule_(RuleOf(optimizer, shape)),
      dim_(shape.dim),
      dtype_(dtype),
      low_(-LargestValue(dtype)),
      high_(LargestValue(dtype)) {
  std::optional<Bounds> bounds;
  std::visit(
      [&](const auto& settings) {
        if constexpr (requires { settings.lr; }) lr_ = settings.lr;
        if constexpr (requires { settings.weight_decay; }) decay_ = settings.weight_decay;
        if constexpr (requires { settings.weight_bounds; }) bounds = settings.weight_bounds;
      },
      optimizer);
  if (bounds) {
    bounded_ = true;
    low_ = Nearest(dtype, bounds->low);
    high_ = Nearest(dtype, bounds->high);
  }
  for (const StateColumn& state : rule_.state)
    first_state_.insert(first_state_.end(), state.width, state.first_value);
}

Updater::Step Updater::StepAt(uint64_t number, double lr) const {
  return {rule_.coefficients(number, lr),
          rule_.decouples_decay ? static_cast<float>(lr * decay_) : 0};
}

void Updater::Push(const Step& step, std::byte* weights, float* state, const float* gradient,
                   double show, Dither dither) const {
  const bool half = dtype_ != DType::kFloat32;
  Scratch widened(half ? dim_ : 0);
  const std::span<float> values(half ? widened.data() : reinterpret_cast<float*>(weights), dim_);
  if (half) Widen(dtype_, weights, values);

  const float scale = rule_.divides_by_show && show > 0 ? static_cast<float>(1 / show) : 1;
  const float penalty = rule_.decouples_decay ? 0 : decay_;
  Scratch adjusted(scale != 1 || penalty != 0 ? dim_ : 0);
  if (!adjusted.empty()) {
    Combine(scale, gradient, penalty, values.data(), adjusted);
    gradient = adjusted.data();
  }
  const auto run = [&](float* target) {
    const RowUpdate row{target, state, gradient};
    rule_.kernel(step.coefficients, dim_, {&row, 1});
  };

  if (!half) {
    if (step.shrinkage != 0) {
      Combine(-step.shrinkage, values.data(), 1, values.data(), values);
      Saturate(values);
    }
    run(values.data());
    if (bounded_) Clamp(values, low_, high_);
    return;
  }
  // Half precision: compute the change separately, since adding a small change to a float32 weight
  // would round it away.
  Scratch changes(dim_);
  Combine(-step.shrinkage, values.data(), 0, values.data(), changes);
  run(rule_.reads_weights ? values.data() : changes.data());
  NarrowSums(dtype_, values, changes.data(), dither, low_, high_, weights);
}

}  // namespace sparsekv
