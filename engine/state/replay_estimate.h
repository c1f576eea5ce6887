// Estimates how long a restart would take to replay the log, so that recovery points can bound it.
#pragma once

#include <chrono>

#include "table/disk_tier.h"

namespace sparsekv {

// Counts since the store was opened. The difference of two is the work between them.
struct WorkDone {
  uint64_t log_records = 0;
  uint64_t spilled_keys_written = 0;
  DiskReads reads = {};
};

using Seconds = std::chrono::duration<double>;

// `log_bytes` is the size of the log records between `start` and `end`.
Seconds EstimateReplay(const WorkDone& start, const WorkDone& end, uint64_t log_bytes);

// The estimate at which a recovery point is due. It rises with the rows in memory, which each
// recovery point writes and each restart reads anyway.
Seconds LongestReplay(size_t memory_bytes);

}  // namespace sparsekv
