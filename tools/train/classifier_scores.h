// Scores of a binary classifier, over any number of examples in fixed memory.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/status.h"

namespace sparsekv {

double LogLoss(float logit, bool positive);

class Metrics {
 public:
  // `logit` must be finite.
  void Add(float logit, bool positive);

  // To combine trainers' scores, each encodes its own, and Merge adds an encoding to this one.
  std::string Encode() const;
  Status Merge(std::string_view encoded);

  uint64_t examples() const { return examples_; }
  // The mean log loss, or nullopt if there are no examples.
  std::optional<double> logloss() const;
  // The area under the ROC curve, or nullopt unless both classes occur. Logits within about 0.05%
  // of each other count as tied.
  std::optional<double> auc() const;

 private:
  static constexpr int kBucketBits = 20;

  uint64_t examples_ = 0;
  double loss_ = 0;
  // A histogram of the logits, in ascending order. Each bucket counts {negatives, positives}.
  std::vector<std::array<uint64_t, 2>> buckets_{size_t{1} << kBucketBits};
};

}  // namespace sparsekv
