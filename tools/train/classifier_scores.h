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

  // For adding up several trainers'.
  std::string Encode() const;
  Status Merge(std::string_view encoded);

  uint64_t examples() const { return examples_; }
  // Nothing without examples.
  std::optional<double> logloss() const;
  // Nothing unless both classes occur. Logits within about 0.05% of each other count as tied.
  std::optional<double> auc() const;

 private:
  static constexpr int kBucketBits = 20;

  uint64_t examples_ = 0;
  double loss_ = 0;
  // Negatives and positives, by logit.
  std::vector<std::array<uint64_t, 2>> buckets_{size_t{1} << kBucketBits};
};

}  // namespace sparsekv
