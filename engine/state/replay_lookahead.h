// Reads the log a little ahead of its replay, and has the rows of the coming writes brought in from
// disk meanwhile.
#pragma once

#include "engine/log/log_reader.h"
#include "engine/state/store_state.h"

namespace sparsekv {

// Like ReadLog, for a `replay` that applies each record to `state`.
StatusOr<LogContents> ReplayWithLookahead(
    const Files& files, const Path& directory, uint64_t after, StoreState& state,
    absl::FunctionRef<Status(Receipt, const LogRecord&)> replay);

}  // namespace sparsekv
