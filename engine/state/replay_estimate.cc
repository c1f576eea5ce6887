#include "engine/state/replay_estimate.h"

#include <algorithm>

namespace sparsekv {
namespace {

// Measured on two cores; see the recovery benchmark in docs/performance.md.
constexpr Seconds kPerLogByte{2.5e-9};
constexpr Seconds kPerLogRecord{3e-6};
constexpr Seconds kPerEvictedRow{3e-6};
constexpr Seconds kPerRestoredByte{1e-9};

constexpr Seconds kLongestSmallReplay{6};

}  // namespace

Seconds EstimateReplay(const WorkDone& start, const WorkDone& end, uint64_t log_bytes) {
  const auto written = static_cast<double>(end.spilled_keys_written - start.spilled_keys_written);
  const auto misses = static_cast<double>(end.reads.keys - start.reads.keys);
  // A pull brings in the rows that its push then finds in memory. Replay has no pulls, so their
  // misses count too, up to one for each key written.
  const double share_repeated = written >= misses ? 1 : written / misses;
  return static_cast<double>(log_bytes) * kPerLogByte +
         static_cast<double>(end.log_records - start.log_records) * kPerLogRecord +
         share_repeated * (end.reads.time - start.reads.time + misses * kPerEvictedRow);
}

Seconds LongestReplay(size_t memory_bytes) {
  return std::max(kLongestSmallReplay, 3 * static_cast<double>(memory_bytes) * kPerRestoredByte);
}

}  // namespace sparsekv
