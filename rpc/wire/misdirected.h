// The error for a call that has reached a server which is not, or no longer, the primary that it
// was meant for. The client sees it as a broken connection: it looks for the primary and repeats
// the call, which may already have run.
#pragma once

#include "base/status.h"

namespace sparsekv {

inline constexpr const char* kMisdirectedMark = "sparsekv-misdirected";

inline Status Misdirected(std::string_view why) {
  Status status = Unavailable("{}", why);
  status.SetPayload(kMisdirectedMark, {});
  return status;
}

inline bool IsMisdirected(const Status& status) {
  return status.GetPayload(kMisdirectedMark).has_value();
}

}  // namespace sparsekv
