// Serves the method Await asynchronously, so that a waiting trainer holds no thread.
#pragma once

#include <memory>

#include "rpc/server/handlers.h"
#include "rpc/server/readiness.h"

namespace grpc {
class ServerBuilder;
class ServerContext;
}  // namespace grpc

namespace sparsekv {

class AwaitService {
 public:
  // Registers the method. `readiness` must outlive the service, and the service
  // must outlive gRPC's server.
  static std::unique_ptr<AwaitService> Add(grpc::ServerBuilder& builder,
                                           const Readiness& readiness);
  virtual ~AwaitService() = default;

  // Call it once gRPC's server has started.
  virtual void Start() = 0;
  // Answers the calls that wait, and tells later ones to retry.
  virtual void Drain() = 0;
  // Call it after gRPC's server has shut down and before that is destroyed, even without Start.
  virtual void Stop() = 0;
};

// An error's message travels in a trailer, where escaping may triple its size. Clients refuse
// trailers above 8 KiB.
inline constexpr size_t kMaxErrorBytes = 2500;

// Converts a handler's error for gRPC, and marks it with kOwnErrorTrailer unless it is Misdirected.
grpc::Status Refusal(grpc::ServerContext& context, const Status& status);
// The error for a call that finds no handlers. It puts any recovery's report in a trailer.
Status NotReady(grpc::ServerContext& context, const Readiness& readiness);

}  // namespace sparsekv
