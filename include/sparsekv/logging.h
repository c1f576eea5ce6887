// Where the library reports what no call can return: failures in the background, and the progress
// of a long recovery.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace sparsekv {

enum class LogLevel : uint8_t { kInfo, kWarning, kError };

// The callback runs on any thread, one message at a time, and maybe under a store's locks. So it
// must be quick, and must neither throw nor call the library.
using LogCallback = std::function<void(LogLevel level, std::string_view message)>;

// For the whole process. Once this returns, the previous callback is no longer running. Null
// restores the default, which writes warnings and errors to standard error.
void SetLogCallback(LogCallback callback);

}  // namespace sparsekv
