// Writes a server's log to standard error.
#pragma once

#include <cstdint>

namespace sparsekv {

enum class LogFormat : uint8_t { kText, kJson };

// Makes itself the process's log callback, for as long as it lives.
class ServerLog {
 public:
  explicit ServerLog(LogFormat format);
  ServerLog(const ServerLog&) = delete;
  ServerLog& operator=(const ServerLog&) = delete;
  ~ServerLog();
};

}  // namespace sparsekv
