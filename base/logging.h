// Sends messages to the user's log callback. For the log of writes, see engine/log/log.h.
#pragma once

#include "base/status.h"
#include "sparsekv/logging.h"

namespace sparsekv {

void LogMessage(LogLevel level, std::string_view message);

// For an error that has no caller to go to, as in a destructor. Does nothing if `status` is OK.
inline void LogIfError(const Status& status, std::string_view context) {
  if (!status.ok()) LogMessage(LogLevel::kWarning, MessageOf(WithContext(status, context)));
}

}  // namespace sparsekv
