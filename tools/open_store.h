// The STORE argument: grpc://host:port,host:port, a save, or a data directory.
#pragma once

#include "base/status.h"
#include "sparsekv/client.h"

namespace sparsekv {

struct StoreArgument {
  std::string location;  // Empty for a new store that is memory only.
  uint64_t memory_bytes = 0;
  double timeout_seconds = 60;
  std::string token_file;
  Client::Options client;  // But for its timeout and token.

  bool remote() const { return location.starts_with("grpc://"); }
  bool IsSave() const;
};

// From the file if there is one, and otherwise from SPARSEKV_TOKEN.
StatusOr<std::string> FindToken(const std::string& token_file);

enum class IfMissing : uint8_t { kCreate, kFail };

// A save is loaded into memory, and stays as it is.
StatusOr<std::unique_ptr<Store>> OpenStore(const StoreArgument& argument, IfMissing if_missing);

// These two draw a progress bar. The save reports its fallbacks on standard error.
StatusOr<SaveResult> SaveWithProgress(Store& store, const std::string& directory,
                                      SaveOptions options = {});
Status LoadWithProgress(Store& store, const std::string& directory);

}  // namespace sparsekv
