// Exports a server's metrics to Prometheus. docs/operations.md lists them.
#pragma once

#include <chrono>

#include "engine/engine.h"
#include "sparsekv/server.h"

namespace sparsekv {

struct KeyCounts {
  std::atomic<uint64_t> read = 0;
  std::atomic<uint64_t> written = 0;
};

// Thread-safe. It serves HTTP until it is destroyed.
class ServerMetrics {
 public:
  // Refuses settings that are malformed or unsafe.
  static Status Check(const Server::Options& options);
  // `options` must have passed Check. `engine` and `keys` must outlive the result.
  static StatusOr<std::unique_ptr<ServerMetrics>> Start(Engine& engine, const KeyCounts& keys,
                                                        const Server::Options& options);
  virtual ~ServerMetrics() = default;

  virtual void NoteCall(std::string_view method, absl::StatusCode code,
                        std::chrono::duration<double> time) = 0;
  virtual const std::string& address() const = 0;
};

}  // namespace sparsekv
