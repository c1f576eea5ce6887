// Connects to a store that runs on one or more servers. Link sparsekv::rpc.
#pragma once

#include <chrono>
#include <memory>

#include "sparsekv/store.h"

namespace sparsekv {

// A Store whose calls go to the servers that own the keys.
//
// Calls are retried until the timeout, across a server's restart, and a retried write is applied
// once. Errors name the server. If a server comes back without writes that it had acknowledged,
// calls fail with DataLoss until some client's LoadAll or AcceptLoss succeeds.
class Client : public Store {
 public:
  struct Options {
    // The limit for each call. Saves and loads may take longer, as long as the servers keep
    // answering. While a server recovers from a crash, the timeout restarts whenever it reports
    // progress.
    std::chrono::milliseconds timeout = std::chrono::seconds(60);
    std::string token = {};
    // Paths of PEM files. `tls_ca` turns TLS on, and is the authority that must have signed the
    // servers' certificates. Set the other two if the servers ask for a client certificate.
    std::string tls_ca = {};
    std::string tls_cert = {};
    std::string tls_key = {};
    // The precision on the network of sparse variables' gradients, and of pulls that read only
    // their weights. Everything else is sent exactly.
    DType wire_dtype = DType::kFloat32;
    // Passes keys and rows through shared memory to each server that is on this host.
    bool shared_memory = true;
    // Replaces `token` with the file's first line. This file and those for TLS may be replaced
    // while the client runs.
    std::string token_file = {};
  };

  // `addresses` is "host:port,host:port", every server once, in any order. An address may also be
  // "unix:///path". Waits for the servers to start. Of a cluster under etcd, any one server is
  // enough.
  static absl::StatusOr<std::unique_ptr<Client>> Connect(std::string_view addresses,
                                                         const Options& options);
  static absl::StatusOr<std::unique_ptr<Client>> Connect(std::string_view addresses) {
    return Connect(addresses, Options());
  }

  // These two need a cluster under etcd. Training goes on meanwhile.

  struct ResizeOptions {
    // How many shares, and how many copies of each. Without a value, it stays as it is.
    std::optional<uint32_t> count = std::nullopt;
    std::optional<uint32_t> copies = std::nullopt;
    ProgressCallback progress = nullptr;
  };
  // Takes spares, or makes spares of the servers that it no longer needs. After an error, the
  // cluster is whole in the old layout or in the new, and the call can be repeated.
  virtual absl::Status Resize(const ResizeOptions& options) = 0;
  // Hands the work of the server at this address to others, so that it can be stopped. It takes no
  // place again until it restarts.
  virtual absl::Status Drain(std::string_view address) = 0;
};

}  // namespace sparsekv
