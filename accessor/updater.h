// Runs an optimizer's kernel on one row, with what all optimizers share: weight decay, bounds and
// half precision.
#pragma once

#include "accessor/precision.h"
#include "accessor/rule.h"

namespace sparsekv {

// Immutable.
class Updater {
 public:
  struct Step {
    Coefficients coefficients{};
    float shrinkage = 0;  // The fraction of each weight that decoupled weight decay removes.
  };

  Updater(const Optimizer& optimizer, RuleShape shape, DType dtype);

  const Rule& rule() const { return rule_; }
  double lr() const { return lr_; }
  // Whether Push, with a `show` of 1, does nothing but run the kernel.
  bool bare() const { return dtype_ == DType::kFloat32 && decay_ == 0 && !bounded_; }

  Step StepAt(uint64_t number, double lr) const;
  void Push(const Step& step, std::byte* weights, float* state, const float* gradient, double show,
            Dither dither) const;
  void ResetState(float* state) const {
    std::copy(first_state_.begin(), first_state_.end(), state);
  }

 private:
  Rule rule_;
  uint32_t dim_;
  DType dtype_;
  double lr_ = 0;
  float decay_ = 0;
  bool bounded_ = false;
  float low_;
  float high_;
  std::vector<float> first_state_;
};

}  // namespace sparsekv
