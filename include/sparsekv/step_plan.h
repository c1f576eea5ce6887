// The pull and the push of one training step, for any number of variables.
//
//   StepPlan plan(store);
//   plan.Pull(std::array{StepPlan::Lookup{"users", user_ids, user_rows},
//                        StepPlan::Lookup{"items", item_ids, pooled_items, bounds}});
//   plan.Push(std::array{StepPlan::Gradient{user_gradients}, StepPlan::Gradient{item_gradients}});
#pragma once

#include <memory>

#include "sparsekv/store.h"

namespace sparsekv {

class VariablePlan;

// Gives the same bits as separate pulls and pushes, in less time. Pull merges repeated keys and
// notes where their rows are, and Push reuses both. Anything may happen to the rows in between.
// One thread at a time may use a plan, and the store must outlive it.
class StepPlan {
 public:
  struct Lookup {
    std::string_view variable;
    std::span<const Key> keys;
    // Gets a row for each key or, with `bounds`, for each bag.
    std::span<float> output;
    // Bag i has the keys from bounds[i] up to bounds[i + 1], and its output is the sum of their
    // rows. The first bound is 0, and the last is the number of keys.
    std::span<const int64_t> bounds = {};
    std::span<const float> weights = {};  // With `bounds`: a factor for each key, or none.
    bool mean = false;                    // With `bounds`: divides each sum by its bag's size.
    Missing missing = Missing::kInit;     // The same for all lookups of a variable.
    // If not 0, the output's rows begin this many floats apart, as columns of a wider matrix do.
    // `output` then ends with its last row.
    size_t stride = 0;
  };

  // The gradient of one lookup's output.
  struct Gradient {
    std::span<const float> values;
    // Replaces the optimizer's rate. The same for all lookups of a variable.
    std::optional<double> lr = std::nullopt;
    // For a click-through variable: one for each key, or none.
    std::span<const double> shows = {};
    std::span<const double> clicks = {};
    size_t stride = 0;  // As in Lookup.
  };

  explicit StepPlan(Store& store) : store_(&store) {}

  // Fills the outputs in one round trip, and replaces the plan of any earlier pull.
  absl::Status Pull(std::span<const Lookup> lookups);
  // Takes one optimizer step on each variable, in one write. It needs a gradient for each lookup of
  // the last pull, in the same order.
  absl::Status Push(std::span<const Gradient> gradients);

 private:
  Store* store_;
  std::vector<std::shared_ptr<VariablePlan>> variables_;
  std::vector<size_t> variable_of_;  // For each lookup, an index into variables_.
};

}  // namespace sparsekv
