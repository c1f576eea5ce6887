#include "tools/metrics.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace sparsekv {

double LogLoss(float logit, bool positive) {
  const double margin = positive ? logit : -logit;
  return std::max(-margin, 0.0) + std::log1p(std::exp(-std::abs(margin)));
}

void Metrics::Add(float logit, bool positive) {
  ++examples_;
  loss_ += LogLoss(logit, positive);
  // A float's bits sort as it does once the negative ones are reversed.
  const auto bits = std::bit_cast<uint32_t>(logit + 0.0F);
  const uint32_t rank = logit < 0 ? ~bits : bits | 1U << 31;
  ++buckets_[rank >> (32 - kBucketBits)][positive ? 1 : 0];
}

std::optional<double> Metrics::logloss() const {
  return examples_ == 0 ? std::nullopt : std::optional(loss_ / static_cast<double>(examples_));
}

std::optional<double> Metrics::auc() const {
  double negatives = 0;
  double positives = 0;
  double ordered_pairs = 0;
  for (const auto& [negative, positive] : buckets_) {
    ordered_pairs +=
        static_cast<double>(positive) * (negatives + static_cast<double>(negative) / 2);
    negatives += static_cast<double>(negative);
    positives += static_cast<double>(positive);
  }
  return negatives == 0 || positives == 0 ? std::nullopt
                                          : std::optional(ordered_pairs / (negatives * positives));
}

}  // namespace sparsekv
