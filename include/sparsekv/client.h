#pragma once

#include <chrono>
#include <memory>

#include "sparsekv/store.h"

namespace sparsekv {

// A store on servers. Link sparsekv::rpc.
//
// Calls are retried until the timeout, across a server's restart, and a retried write is applied
// once. Errors name the server. If a server comes back without writes that it had acknowledged,
// calls fail with DataLoss until LoadAll succeeds.
class Client : public Store {
 public:
  struct Options {
    // For each call. Saves and loads may take longer, as long as the servers keep answering. While
    // a server recovers, it counts from the last time that the recovery advanced.
    std::chrono::milliseconds timeout = std::chrono::seconds(60);
    std::string token = {};
    // Paths of PEM files. `tls_ca` turns TLS on, and names whom the servers' certificates must come
    // from. The other two are for servers that check their clients'.
    std::string tls_ca = {};
    std::string tls_cert = {};
    std::string tls_key = {};
    // What sparse variables' gradients, and pulls of their weights alone, are rounded to on the
    // way.
    DType wire_dtype = DType::kFloat32;
  };

  // `addresses` is "host:port,host:port", every server once, in any order. Waits for them to start.
  static absl::StatusOr<std::unique_ptr<Client>> Connect(std::string_view addresses,
                                                         const Options& options);
  static absl::StatusOr<std::unique_ptr<Client>> Connect(std::string_view addresses) {
    return Connect(addresses, Options());
  }
};

}  // namespace sparsekv
