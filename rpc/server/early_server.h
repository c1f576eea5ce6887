// A server that listens before its store is open, so that clients can wait through a long recovery.
#pragma once

#include "engine/engine.h"
#include "sparsekv/server.h"

namespace sparsekv {

class EarlyServer : public Server {
 public:
  // Starts to listen. Until Serve, every call gets Unavailable and the recovery's progress.
  static StatusOr<std::unique_ptr<EarlyServer>> Listen(const Options& options);

  // Pass the result as Tuning::on_recovery. The callback may outlive the server.
  virtual RecoveryCallback progress_callback() = 0;
  // Starts to answer calls, on the connections that clients already have. Call it once. `store`
  // must outlive the server.
  virtual Status Serve(Engine& store) = 0;
};

}  // namespace sparsekv
