// Log records as the log holds them, which is also how a primary sends them to its backups.
#pragma once

#include "engine/log/log_record.h"

namespace sparsekv {

// Consecutive records of one run, each with its header. It does not own the bytes.
struct RecordBatch {
  Receipt first;
  Bytes bytes;  // Aligned for keys.

  enum class Check : uint8_t { kHeaders, kEverything };
  // Fails at a record that is damaged or cut short. Returns the position of the last one.
  StatusOr<uint64_t> ForEach(Check check,
                             absl::FunctionRef<Status(Receipt, const LogRecord&)> visit) const;
};

}  // namespace sparsekv
