// Serves a store over gRPC. Link sparsekv::rpc.
#pragma once

#include <memory>

#include "sparsekv/large_scale_kv.h"

namespace sparsekv {

// A running server. Its connections may take half of the process's limit on open files. Further
// clients are told to retry.
class Server {
 public:
  struct Options {
    // "host:port" or "unix:///path". Port 0 picks a free one.
    std::string listen = "127.0.0.1:7070";
    std::string save_root = ".";  // Clients save and load only below this path or s3:// URL.
    // If set, every call but a health check must carry this token. Without a token, `listen` must
    // be a loopback address, and the server admits only this process's user, or with `tls_ca`, any
    // client with a certificate.
    std::string token = {};
    // Without a token, allows any address and any user.
    bool insecure = false;
    // Paths of PEM files. With `tls_ca`, clients too need a certificate, from that authority.
    std::string tls_cert = {};
    std::string tls_key = {};
    std::string tls_ca = {};
    std::string metrics = {};  // HOST:PORT for Prometheus.
    // The most memory for the keys and values of calls in progress. Past it, clients are told to
    // retry.
    uint64_t in_flight_bytes = uint64_t{2} << 30;
    // These files have a token on each line. The first replaces `token`, and the second's tokens
    // can only read. They and the files for TLS may be replaced while the server runs.
    std::string token_file = {};
    std::string read_token_file = {};
    std::string health = {};  // A further HOST:PORT, with only the health service, and without TLS.
  };

  // `store` must outlive the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(LargeScaleKV& store, const Options& options);

  // Refuses new calls, and gives those in progress a few seconds to finish.
  virtual ~Server() = default;

  // The address that it listens on, with the port that was actually bound.
  virtual const std::string& address() const = 0;
  // The same for the metrics and for `health`, or empty.
  virtual std::string metrics_address() const = 0;
  virtual std::string health_address() const = 0;
};

}  // namespace sparsekv
