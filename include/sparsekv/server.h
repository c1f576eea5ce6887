#pragma once

#include <memory>

#include "sparsekv/large_scale_kv.h"

namespace sparsekv {

// Serves a store over gRPC. Link sparsekv::rpc.
class Server {
 public:
  struct Options {
    std::string listen = "127.0.0.1:7070";  // Port 0 picks a free one.
    std::string save_root = ".";            // Clients save and load only below this directory.
  };

  // `store` must outlive the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(LargeScaleKV& store, const Options& options);

  // Refuses new calls, and gives those in progress a few seconds to finish.
  virtual ~Server() = default;

  // "host:port", with the port that it got.
  virtual const std::string& address() const = 0;
};

}  // namespace sparsekv
