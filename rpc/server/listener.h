// Accepts a server's connections, decides which may stay, and hands them to gRPC.
//
// We do not use gRPC's own listener. It has no limit on connections, it never accepts again once it
// has run out of descriptors, and it cannot tell who is connecting.
#pragma once

#include <memory>

#include "rpc/wire/security.h"

namespace grpc {
class ServerBuilder;
}  // namespace grpc

namespace sparsekv {

class Listener {
 public:
  // Binds the port. Clients wait in its backlog until Start.
  static StatusOr<std::unique_ptr<Listener>> Add(grpc::ServerBuilder& builder,
                                                 const Server::Options& options,
                                                 const ServerSecrets& secrets,
                                                 size_t max_connections);
  // Closes the port. Destroy it before gRPC's server shuts down.
  virtual ~Listener() = default;

  // Starts a thread that accepts connections. Call it once gRPC's server has started.
  virtual void Start() = 0;
  virtual uint16_t port() const = 0;
};

}  // namespace sparsekv
