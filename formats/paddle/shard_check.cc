#include "formats/paddle/shard_check.h"

#include <algorithm>
#include <numeric>

namespace sparsekv {
namespace {

// So many random keys of a whole table have a larger common divisor about once in 4,000 tables.
constexpr uint64_t kTellingKeys = 12;

}  // namespace

void ShardCheck::Add(uint64_t shard, Key key) {
  ++rows_[shard];
  if (key == shard || (divisor_ != 0 && divisor_ <= rows_.size())) return;
  divisor_ = std::gcd(divisor_, std::max(key, shard) - std::min(key, shard));
  ++differences_;
}

std::optional<uint64_t> ShardCheck::LikelyShards() const {
  const uint64_t files = rows_.size();
  if (divisor_ <= files) return std::nullopt;
  if (divisor_ % files != 0) return divisor_;
  // A whole table can give a multiple of its N too: by chance, or if its ids are all round numbers,
  // which then go to one file.
  const bool spread = files == 1 || files - std::ranges::count(rows_, 0) > 1;
  return differences_ >= kTellingKeys && spread ? std::optional(divisor_) : std::nullopt;
}

}  // namespace sparsekv
