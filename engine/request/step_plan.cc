// Sorts a step's lookups by variable. variable_plan.cc does the work.
#include "sparsekv/step_plan.h"

#include <absl/container/flat_hash_map.h>

#include "engine/request/variable_plan.h"

namespace sparsekv {

Status StepPlan::Pull(std::span<const Lookup> lookups) {
  variables_.clear();
  variable_of_.clear();
  absl::flat_hash_map<std::string_view, size_t> indexes;
  std::vector<size_t> variable_of;
  std::vector<std::vector<Lookup>> by_variable;
  for (const Lookup& lookup : lookups) {
    const auto [found, added] = indexes.try_emplace(lookup.variable, by_variable.size());
    if (added) by_variable.emplace_back();
    by_variable[variable_of.emplace_back(found->second)].push_back(lookup);
  }
  ASSIGN_OR_RETURN(variables_, VariablePlan::Pull(*store_, by_variable, /*will_push=*/true));
  variable_of_ = std::move(variable_of);
  return OkStatus();
}

Status StepPlan::Push(std::span<const Gradient> gradients) {
  if (gradients.size() != variable_of_.size()) {
    return InvalidArgument("got {} gradients for the {} lookups that the plan has pulled",
                           gradients.size(), variable_of_.size());
  }
  std::vector<std::vector<Gradient>> by_variable(variables_.size());
  for (size_t i = 0; i < gradients.size(); ++i)
    by_variable[variable_of_[i]].push_back(gradients[i]);
  std::vector<PlannedPush> pushes(variables_.size());
  std::vector<WriteOp> ops;
  for (size_t i = 0; i < variables_.size(); ++i) {
    ASSIGN_OR_RETURN(pushes[i], variables_[i]->Sum(by_variable[i], VariablePlan::Sent::kAtOnce));
    ops.push_back(pushes[i].op(by_variable[i][0].lr));
  }
  return store_->Write(ops);
}

}  // namespace sparsekv
