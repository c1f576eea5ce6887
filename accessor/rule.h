// An optimizer as the store runs it: the state that it keeps in each row, and its kernel.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "sparsekv/spec.h"

namespace sparsekv {

// What a kernel needs for one step. Each rule names its own coefficients.
using Coefficients = std::array<float, 4>;

// Updates rows[i] (weights, then state) by gradients[i], for each i below `count`.
using Kernel = void (*)(const Coefficients& coefficients, size_t dim, float* const* rows,
                        const float* const* gradients, size_t count);

struct StateColumn {
  std::string name;
  uint32_t width = 0;
  float first_value = 0;
};

struct Rule {
  std::vector<StateColumn> state;
  Kernel kernel = nullptr;
  // `step` counts from 1. `lr` replaces the optimizer's rate.
  std::function<Coefficients(uint64_t step, std::optional<double> lr)> coefficients;
};

// One for each alternative of Optimizer, defined beside its kernel.
Rule MakeRule(const SGD& sgd, const VariableSpec& spec);
Rule MakeRule(const Adagrad& adagrad, const VariableSpec& spec);
Rule MakeRule(const RowwiseAdagrad& adagrad, const VariableSpec& spec);
Rule MakeRule(const Adam& adam, const VariableSpec& spec);

inline Rule RuleOf(const VariableSpec& spec) {
  return std::visit([&](const auto& chosen) { return MakeRule(chosen, spec); }, spec.optimizer);
}

}  // namespace sparsekv
