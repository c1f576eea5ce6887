#include "tools/train/classifier_scores.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/bytes.h"

namespace sparsekv {

double LogLoss(float logit, bool positive) {
  const double margin = positive ? logit : -logit;
  return std::max(-margin, 0.0) + std::log1p(std::exp(-std::abs(margin)));
}

void Metrics::Add(float logit, bool positive) {
  ++examples_;
  loss_ += LogLoss(logit, positive);
  // Map the float to an integer with the same order: invert the bits of a negative one, and set the
  // top bit of any other. Adding 0 turns -0 into +0.
  const auto bits = std::bit_cast<uint32_t>(logit + 0.0F);
  const uint32_t rank = logit < 0 ? ~bits : bits | 1U << 31;
  ++buckets_[rank >> (32 - kBucketBits)][positive ? 1 : 0];
}

// The encoding is the loss, and then the index and both counts of each bucket that is not empty.
std::string Metrics::Encode() const {
  std::string encoded(AsText(BytesOf(loss_)));
  for (uint64_t i = 0; i < buckets_.size(); ++i) {
    if (buckets_[i][0] + buckets_[i][1] != 0)
      encoded.append(AsText(BytesOf(i))).append(AsText(BytesOf(buckets_[i])));
  }
  return encoded;
}

Status Metrics::Merge(std::string_view encoded) {
  using Entry = std::array<uint64_t, 3>;
  if (encoded.size() % sizeof(Entry) != sizeof loss_)
    return DataLoss("a trainer's scores are malformed");
  loss_ += LoadUnaligned<double>(encoded.data());
  for (size_t at = sizeof loss_; at < encoded.size(); at += sizeof(Entry)) {
    const auto [index, negatives, positives] = LoadUnaligned<Entry>(&encoded[at]);
    buckets_[index % buckets_.size()][0] += negatives;
    buckets_[index % buckets_.size()][1] += positives;
    examples_ += negatives + positives;
  }
  return OkStatus();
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
