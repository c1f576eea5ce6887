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

// The numbers that a kernel needs for one step, such as the rate. Each rule decides their meaning.
using Coefficients = std::array<float, 4>;

template <typename... Numbers>
Coefficients CoefficientsOf(Numbers... numbers) {
  return {static_cast<float>(numbers)...};
}

struct RowUpdate {
  float* weights;
  float* state;  // The rule's state columns, one after another.
  const float* gradient;
};

using Kernel = void (*)(const Coefficients& coefficients, size_t dim,
                        std::span<const RowUpdate> rows);

struct StateColumn {
  std::string name;
  uint32_t width = 0;
  float first_value = 0;
};

// How many weights a rule updates in each row, and whether the variable is dense.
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
  // If false, the kernel must only add to the weights. For half precision, Updater then runs it on
  // a separate buffer to get the change alone.
  bool reads_weights = false;
  bool divides_by_show = false;
  // If true, weight decay shrinks the weights directly, as in AdamW. If false, it is added to the
  // gradient.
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

// Wraps a kernel so that each call runs the version for this CPU. HWY_EXPORT(name) must come first.
#define SPARSEKV_KERNEL(name) [](auto... arguments) { HWY_DYNAMIC_DISPATCH(name)(arguments...); }
