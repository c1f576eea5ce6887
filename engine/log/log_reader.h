#pragma once

#include "engine/log/log_record.h"

namespace sparsekv {

struct LogSegment {
  uint64_t first_position = 0;
  uint64_t bytes = 0;
  uint64_t sound_bytes = 0;  // Set by ReadLog: up to the end of its last sound record.
};

struct LogContents {
  uint64_t last_position = 0;
  std::vector<LogSegment> segments;  // Those that gave a record.
  std::vector<LogSegment> useless;   // Before the start, or past the end.
};

// Visits the records after position `after`, in order, and changes no file. Damage ends the log if
// it lies past the last recorded sync, and is otherwise an error that names the file.
StatusOr<LogContents> ReadLog(const Files& files, const Path& directory, uint64_t after,
                              absl::FunctionRef<Status(Receipt, const LogRecord&)> visit);

}  // namespace sparsekv
