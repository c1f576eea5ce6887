// A factorization machine whose parameters live in a store. Without factors it is logistic
// regression.
#pragma once

#include "sparsekv/store.h"
#include "tools/examples.h"

namespace sparsekv {

class FactorizationMachine {
 public:
  // A row is a feature's weight and then its factors.
  static constexpr std::string_view kFeatures = "features";
  static constexpr std::string_view kBias = "bias";

  // Goes on from the store's variables if it has them.
  static StatusOr<FactorizationMachine> Open(Store& store, uint32_t factors, double lr,
                                             uint64_t seed);

  // The logit of each example, valid until the next call.
  StatusOr<std::span<const float>> Predict(std::span<const Example> batch);
  // One step on the summed log loss of the batch that was last predicted.
  Status Update(std::span<const Example> batch);

 private:
  FactorizationMachine(Store& store, uint32_t factors, double lr)
      : store_(&store), factors_(factors), lr_(lr) {}

  Store* store_;
  size_t factors_;
  double lr_;
  std::vector<Key> keys_;
  std::vector<float> rows_;
  std::vector<float> factor_sums_;  // For each example.
  std::vector<float> logits_;
};

}  // namespace sparsekv
