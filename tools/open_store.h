// The STORE argument: grpc://host:port,host:port, a save, or a data directory.
#pragma once

#include "base/status.h"
#include "sparsekv/store.h"

namespace sparsekv {

struct StoreArgument {
  std::string location;  // Empty for a new store that is memory only.
  uint64_t memory_bytes = 0;
  double timeout_seconds = 60;

  bool remote() const { return location.starts_with("grpc://"); }
};

enum class IfMissing : uint8_t { kCreate, kFail };

// A save is loaded into memory, and stays as it is.
StatusOr<std::unique_ptr<Store>> OpenStore(const StoreArgument& argument, IfMissing if_missing);

// These two draw a progress bar. The save reports its fallbacks on standard error.
StatusOr<SaveResult> SaveWithProgress(Store& store, const std::string& directory, bool incremental);
Status LoadWithProgress(Store& store, const std::string& directory);

}  // namespace sparsekv
