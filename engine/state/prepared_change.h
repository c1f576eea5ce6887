// The file that lets a server finish a change after a restart. It holds the log record that
// finishing will append, and lies in the change's ReplayParts folder.
#pragma once

#include "engine/log/log_record.h"
#include "engine/save/replay_parts.h"

namespace sparsekv {

inline constexpr std::string_view kPreparedFile = "prepared";

struct PreparedChange {
  uint64_t id = 0;
  std::string folder;
  std::string body;

  // The result points into `body`.
  StatusOr<LogRecord> Decode() const;
};

Status WritePreparedChange(const LogRecord& record, ReplayParts& folder);
// Finds the prepared changes in a data directory. It skips a file that fails its checksum, as one
// does if a crash cut it short. The server had then not yet agreed to the change.
StatusOr<std::vector<PreparedChange>> ReadPreparedChanges(const Files& files, const Path& root);

}  // namespace sparsekv
