// An optimizer as the store runs it: the state that it keeps in each row, and its kernel.
// docs/optimizers.md says how to add one.
#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "sparsekv/optimizers.h"

namespace sparsekv {

// What a kernel needs for one step. Each rule names its own coefficients.
using Coefficients = std::array<float, 4>;

template <typename... Numbers>
Coefficients CoefficientsOf(Numbers... numbers) {
  return {static_cast<float>(numbers)...};
}

struct RowUpdate {
  float* weights;
  float* state;  // The rule's columns, end to end.
  const float* gradient;
};

using Kernel = void (*)(const Coefficients& coefficients, size_t dim,
                        std::span<const RowUpdate> rows);

struct StateColumn {
  std::string name;
  uint32_t width = 0;
  float first_value = 0;
};

// The weights that a rule is made for.
struct RuleShape {
  uint32_t dim = 0;
  bool dense = false;
};

struct Rule {
  enum class Suits : uint8_t { kAny, kSparse, kDense };

  std::vector<StateColumn> state;
  Kernel kernel = nullptr;
  // `step` counts from 1.
  std::function<Coefficients(uint64_t step, double lr)> coefficients;
  Suits suits = Suits::kAny;
  // Without it the kernel may only add to the weights, and can be given zeros to show its change.
  bool reads_weights = false;
  bool divides_by_show = false;
  // Weight decay then shrinks the weights, and does not join the gradient.
  bool decouples_decay = false;
};

// One for each alternative of Optimizer, defined beside its kernel.
Rule MakeRule(const SGD& sgd, RuleShape shape);
Rule MakeRule(const Adagrad& adagrad, RuleShape shape);
Rule MakeRule(const RowwiseAdagrad& adagrad, RuleShape shape);
Rule MakeRule(const Adam& adam, RuleShape shape);
Rule MakeRule(const AdamW& adam, RuleShape shape);
Rule MakeRule(const FTRL& ftrl, RuleShape shape);
Rule MakeRule(const PaddleAdagrad& adagrad, RuleShape shape);
Rule MakeRule(const PaddleStdAdagrad& adagrad, RuleShape shape);
Rule MakeRule(const PaddleAdagradV2& adagrad, RuleShape shape);
Rule MakeRule(const PaddleAdam& adam, RuleShape shape);
Rule MakeRule(const PaddleSharedAdam& adam, RuleShape shape);
Rule MakeRule(const Summary& summary, RuleShape shape);
Rule MakeRule(const AdamD2Sum& adam, RuleShape shape);

inline std::string_view NameOf(const Optimizer& optimizer) {
  return std::visit([](const auto& chosen) { return chosen.kName; }, optimizer);
}

inline Rule RuleOf(const Optimizer& optimizer, RuleShape shape) {
  return std::visit([&](const auto& chosen) { return MakeRule(chosen, shape); }, optimizer);
}

}  // namespace sparsekv

// The version of a kernel for this CPU. HWY_EXPORT(name) must come before it.
#define SPARSEKV_KERNEL(name) [](auto... arguments) { HWY_DYNAMIC_DISPATCH(name)(arguments...); }
