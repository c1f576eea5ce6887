// The STORE argument: grpc://host:port,host:port, a save, or a data directory.
#pragma once

#include "base/status.h"
#include "sparsekv/client.h"

namespace sparsekv {

struct StoreArgument {
  std::string location;  // Empty for a new store that is memory only.
  uint64_t memory_bytes = 0;
  uint32_t stores = 1;  // That share the memory.
  std::string scratch;  // Empty for the system's temporary directory.
  double timeout_seconds = 60;
  std::string token_file;
  Client::Options client;  // But for its timeout and token.

  bool remote() const { return location.starts_with("grpc://"); }
  bool IsSave() const;
  bool IsDataDirectory() const;
};

// From the file if there is one, and otherwise from SPARSEKV_TOKEN.
StatusOr<std::string> FindToken(const std::string& token_file);

enum class IfMissing : uint8_t { kCreate, kFail };

// A save is loaded into memory, and stays as it is.
StatusOr<std::unique_ptr<Store>> OpenStore(const StoreArgument& argument, IfMissing if_missing);

// What a store may take of `memory_bytes`, so that the whole of a command stays within that.
uint64_t StoreBudget(const StoreArgument& argument);

// For commands that only read. Of a save, only `variable` is needed if it is given, and only the
// keys in `share`: piece `first` of `second`.
StatusOr<std::unique_ptr<Store>> OpenToRead(const StoreArgument& argument,
                                            const std::string& variable = "",
                                            std::pair<uint32_t, uint32_t> share = {0, 1});

// These two draw a progress bar. The save reports its fallbacks on standard error.
StatusOr<SaveResult> SaveWithProgress(Store& store, const std::string& directory,
                                      SaveOptions options = {});
Status LoadWithProgress(Store& store, const std::string& directory);

}  // namespace sparsekv
