// Exports a server's metrics to Prometheus. docs/operations.md lists them.
#pragma once

#include <chrono>

#include "engine/engine.h"
#include "rpc/wire/tokens.h"
#include "sparsekv/server.h"

namespace sparsekv {

class Replica;

struct KeyCounts {
  std::atomic<uint64_t> read = 0;
  std::atomic<uint64_t> written = 0;
};

// Thread-safe. It serves HTTP until it is destroyed.
class ServerMetrics {
 public:
  // Refuses settings that are malformed or unsafe.
  static Status Check(const Server::Options& options);
  // What is read at each scrape. It must outlive the metrics.
  struct Sources {
    Engine* store;           // Null under etcd.
    const Replica* replica;  // Null without.
    const KeyCounts& keys;
  };
  // `options` must have passed Check.
  static StatusOr<std::unique_ptr<ServerMetrics>> Start(Sources sources,
                                                        const Server::Options& options,
                                                        const TokenRules& tokens);
  virtual ~ServerMetrics() = default;

  virtual void NoteCall(std::string_view method, absl::StatusCode code,
                        std::chrono::duration<double> time) = 0;
  virtual const std::string& address() const = 0;
};

}  // namespace sparsekv
