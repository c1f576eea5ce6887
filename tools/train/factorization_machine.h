// A factorization machine whose parameters live in a store. Without factors it is logistic
// regression.
#pragma once

#include "formats/examples/examples.h"
#include "sparsekv/store.h"
#include "tools/common/table_options.h"

namespace sparsekv {

// An example whose rarest id has been shown s < threshold times weighs
// ln(e + ratio * (threshold - s) / threshold).
struct RareIds {
  double threshold = 0;
  double ratio = 20;
  bool watched_only = false;  // Among Example::watched, and not all features.
};

class FactorizationMachine {
 public:
  // A row is a feature's weight and then its factors.
  static constexpr std::string_view kFeatures = "features";
  static constexpr std::string_view kBias = "bias";

  // Creates the variables. If the store has them, it goes on from them, with `table`'s changes.
  static Status Prepare(Store& store, uint32_t factors, const TableOptions& table, uint64_t seed);
  // The store must have been prepared with `table`.
  static StatusOr<FactorizationMachine> Open(Store& store, const TableOptions& table,
                                             RareIds rare = {});

  // The logit of each example, valid until the next call.
  StatusOr<std::span<const float>> Predict(std::span<const Example> batch);
  // One step on the summed log loss of the batch that was last predicted.
  Status Update(std::span<const Example> batch);

 private:
  FactorizationMachine(Store& store, const VariableSpec& spec, const TableOptions& table,
                       RareIds rare);
  // `first` is the place of its features among the batch's.
  float WeightOf(const Example& example, size_t first) const;

  Store* store_;
  size_t factors_;
  bool counts_clicks_;
  std::optional<double> lr_;
  double bias_lr_;
  RareIds rare_;
  std::vector<double> shows_;   // For each key, if rare ids weigh more.
  std::vector<double> clicks_;  // For each key.
  std::vector<Key> keys_;
  std::vector<float> rows_;
  std::vector<float> factor_sums_;  // For each example.
  std::vector<float> logits_;
};

}  // namespace sparsekv
