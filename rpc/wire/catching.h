// Turns exceptions into errors on background threads, where an exception would end the process.
#pragma once

#include <absl/functional/function_ref.h>

#include <exception>

#include "base/status.h"

namespace sparsekv {

inline Status Catching(absl::FunctionRef<Status()> work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return ResourceExhausted("out of memory");
  } catch (const std::exception& error) {
    return IoError("{}", error.what());
  }
}

}  // namespace sparsekv
