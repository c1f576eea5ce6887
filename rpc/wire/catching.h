#pragma once

#include <absl/functional/function_ref.h>

#include <exception>

#include "base/status.h"

namespace sparsekv {

// Turns an exception into an error. It is for a background thread, where one would end the process.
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
