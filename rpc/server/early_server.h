// A server that listens before its store is open, so that clients can wait through a long recovery.
#pragma once

#include "engine/engine.h"
#include "sparsekv/server.h"

namespace sparsekv {

class EarlyServer : public Server {
 public:
  // Until Serve, it refuses every call with Unavailable and the recovery's progress.
  static StatusOr<std::unique_ptr<EarlyServer>> Listen(const Options& options);

  // For Tuning::on_recovery. It may outlive the server.
  virtual RecoveryCallback progress_callback() = 0;
  // Call it once. `store` must outlive the server. Clients keep their connections.
  virtual Status Serve(Engine& store) = 0;
};

}  // namespace sparsekv
