// Reads the log, for recovery and for tools that inspect a data directory.
#pragma once

#include "engine/log/log_record.h"

namespace sparsekv {

struct LogSegment {
  uint64_t first_position = 0;
  uint64_t bytes = 0;
  uint64_t valid_bytes = 0;  // Set by ReadLog: the offset just past the last valid log record.
};

struct LogContents {
  uint64_t last_position = 0;
  std::vector<LogSegment> segments;  // The segments from which a log record was read.
  std::vector<LogSegment> unused;    // The others: too old, or beyond the log's valid end.
};

// Visits the log records after position `after`, in order, and changes no file. Damage past the
// last recorded sync counts as the end of the log. Earlier damage is an error that names the file.
// It stops at position `through`, as if the log ended there.
StatusOr<LogContents> ReadLog(const Files& files, const Path& directory, uint64_t after,
                              absl::FunctionRef<Status(Receipt, const LogRecord&)> visit,
                              uint64_t through = UINT64_MAX - 1);

}  // namespace sparsekv
