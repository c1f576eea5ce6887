// A factorization machine whose parameters live in a store. Without factors it is logistic
// regression.
#pragma once

#include "formats/examples/examples.h"
#include "sparsekv/step_plan.h"
#include "tools/common/table_options.h"

namespace sparsekv {

// Gives more weight to examples with rare ids. If an example's rarest id has been shown s <
// threshold times, its weight is ln(e + ratio * (threshold - s) / threshold).
struct RareIds {
  double threshold = 0;
  double ratio = 20;
  bool watched_only = false;  // Look only at the features in Example::watched.
};

class FactorizationMachine {
 public:
  // The names of the two variables. A row of kFeatures is a feature's weight and then its factors.
  static constexpr std::string_view kFeatures = "features";
  static constexpr std::string_view kBias = "bias";

  // Creates the variables. If the store already has them, keeps their rows and applies the settings
  // in `table`.
  static Status Prepare(Store& store, uint32_t factors, const TableOptions& table, uint64_t seed);
  // The store must have been prepared with `table`.
  static StatusOr<FactorizationMachine> Open(Store& store, const TableOptions& table,
                                             RareIds rare = {});

  // The logit of each example, valid until the next call.
  StatusOr<std::span<const float>> Predict(std::span<const Example> batch);
  // Takes one optimizer step on the summed log loss. `batch` must be the one last given to Predict.
  Status Update(std::span<const Example> batch);

 private:
  FactorizationMachine(Store& store, const VariableSpec& spec, const TableOptions& table,
                       RareIds rare);
  // The example's weight under RareIds. `first` is the index in `keys_` of its first feature.
  float WeightOf(const Example& example, size_t first) const;

  Store* store_;
  size_t factors_;
  bool counts_clicks_;
  std::optional<double> lr_;
  double bias_lr_;
  RareIds rare_;
  // The fields below describe the batch that was last given to Predict.
  StepPlan plan_;
  std::vector<double> shows_;   // For each key, if rare ids weigh more.
  std::vector<double> clicks_;  // For each key.
  std::vector<Key> keys_;
  std::vector<float> rows_;
  std::vector<float> factor_sums_;  // For each example, the sum of its features' factors.
  std::vector<float> logits_;
};

}  // namespace sparsekv
