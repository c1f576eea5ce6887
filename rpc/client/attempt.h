// One try of a call. Fanout decides when to make one, and whether to make another.
#pragma once

#include <grpcpp/completion_queue.h>

#include "rpc/client/fanout.h"

namespace sparsekv {

gpr_timespec ToGrpc(std::chrono::steady_clock::time_point time);

// Until it is over, it waits for one thing: an operation on its completion queue, or a socket.
class Attempt {
 public:
  // Makes the call as an RPC of its own. It fails at once if there is no connection, since only
  // then does gRPC give the reason.
  static std::unique_ptr<Attempt> Plain(Call& call, bool retry,
                                        std::chrono::steady_clock::time_point deadline,
                                        grpc::CompletionQueue& queue, void* tag);
  virtual ~Attempt() = default;

  // The socket that must become readable, or -1 if it waits on the queue.
  virtual int socket() const { return -1; }
  // Takes the wait's outcome. Returns whether the attempt is over.
  virtual bool Advance(bool ok) = 0;
  virtual void Cancel() = 0;

  // The rest describe an attempt that is over.

  virtual Status status() const = 0;
  virtual const grpc::ByteBuffer& reply() const = 0;
  // The error is the server's own, and not the network's.
  virtual bool refused_by_server() const = 0;
  // The server may have received the request.
  virtual bool sent() const { return true; }
  virtual bool worth_retrying() const = 0;
  virtual std::optional<RecoveryReport> recovery_report() const { return std::nullopt; }
};

}  // namespace sparsekv
