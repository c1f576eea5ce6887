// Opens the store that a STORE argument names: servers (grpc://host:port,host:port), a save, or a
// data directory.
#pragma once

#include "base/status.h"
#include "sparsekv/client.h"

namespace sparsekv {

struct StoreArgument {
  std::string location;  // Empty for a new store that is memory only.
  uint64_t memory_bytes = 0;
  uint32_t stores = 1;   // How many open stores share `memory_bytes`.
  std::string scratch;   // Empty for the system's temporary directory.
  bool partial = false;  // One of several servers' data directories will do.
  double timeout_seconds = 60;
  Client::Options client;  // `timeout_seconds` replaces its timeout.

  bool remote() const { return location.starts_with("grpc://") || location.starts_with("unix://"); }
  bool IsSave() const;
  bool IsDataDirectory() const;
  bool IsFolderOfServers() const;
};

// SPARSEKV_TOKEN, or an empty string. A token file takes its place.
std::string DefaultToken();

Client::Options ClientOptions(const StoreArgument& argument);

enum class IfMissing : uint8_t { kCreate, kFail };

// Opens a store that can be changed. A save is loaded into memory, so its files never change.
StatusOr<std::unique_ptr<Store>> OpenStore(const StoreArgument& argument, IfMissing if_missing);

// The memory budget for one store, chosen so that the whole command stays within `memory_bytes`.
uint64_t StoreBudget(const StoreArgument& argument);

// Opens a store for a command that only reads. Two arguments let it skip most of a save. With
// `variable`, only that variable is needed. With `share` = {i, n}, only the keys that server i of n
// would own are needed.
StatusOr<std::unique_ptr<Store>> OpenToRead(const StoreArgument& argument,
                                            const std::string& variable = "",
                                            std::pair<uint32_t, uint32_t> share = {0, 1});

// These three draw a progress bar. If an incremental save had to be a full one, the reason goes to
// standard error.
StatusOr<SaveResult> SaveWithProgress(Store& store, const std::string& directory,
                                      SaveOptions options = {});
Status LoadWithProgress(Store& store, const std::string& directory);
Status ResizeWithProgress(Client& client, Client::ResizeOptions options);

}  // namespace sparsekv
