// A server that listens before its store is open, so that clients can wait through a long recovery.
#pragma once

#include "rpc/replica/options.h"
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

  // Call it in place of Serve. The server then opens and closes a store of its own, as its role in
  // the cluster requires.
  virtual Status JoinCluster(const ReplicaOptions& options) = 0;
  // Does what the destructor would, and returns any error in closing that store.
  virtual Status Stop() = 0;
};

// Sends what gRPC would write to standard error to the log callback, for the whole process.
void LogGrpcsMessages();

}  // namespace sparsekv
