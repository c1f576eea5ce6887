// A port that has only the health service, with neither TLS nor a token. Kubernetes' probes cannot
// use TLS.
#pragma once

#include <grpcpp/server.h>

#include "rpc/server/health_service.h"
#include "rpc/server/listener.h"

namespace sparsekv {

// It serves until it is destroyed.
class HealthPort {
 public:
  static StatusOr<std::unique_ptr<HealthPort>> Open(const std::string& address,
                                                    std::function<bool()> is_ready);
  explicit HealthPort(std::function<bool()> is_ready) : service_(std::move(is_ready)) {}
  ~HealthPort();

  const std::string& address() const { return address_; }

 private:
  HealthService service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Listener> listener_;
  std::string address_;
};

}  // namespace sparsekv
