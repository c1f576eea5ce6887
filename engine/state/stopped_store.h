// Inspects and verifies a save, or the data directory of a stopped store, without changing it.
#pragma once

#include "engine/state/recovery_point.h"

namespace sparsekv {

bool IsDataDirectory(const Files& files, const Path& directory);
// Whether the directory is no save or data directory itself, and has a data directory "server-0".
bool IsFolderOfServers(const Files& files, const Path& directory);

// A locked data directory. No store can open it while this object lives.
struct StoppedStore {
  Path root;
  std::unique_ptr<FileLock> lock;
  RecoveryPoint point;
};

StatusOr<StoppedStore> HoldStoppedStore(const Files& files, const Path& directory);
// Holds the data directory of every server in the folder, in the order of their indexes. Of a
// share's copies, it takes one.
StatusOr<std::vector<StoppedStore>> HoldStoppedServers(const Files& files, const Path& folder);

struct DirectorySummary {
  bool is_save = false;
  // For a data directory, as of its recovery point. Empty for a folder of servers.
  SavedVariables variables;
  uint64_t bytes = 0;
  std::optional<uint64_t> attachment_bytes;
  // The number of writes logged after the recovery point. It is 0 after a clean close.
  uint64_t log_records = 0;
};

StatusOr<DirectorySummary> Summarize(const Files& files, const Path& directory);

struct Verification {
  uint64_t files = 0;
  uint64_t bytes = 0;
  std::vector<Status> problems;  // Each names its file.
};

// Reads and checks every byte that loading the save, or opening the store, could need. For a save,
// it also checks the number of rows.
StatusOr<Verification> Verify(const Files& files, const Path& directory,
                              absl::FunctionRef<void(uint64_t bytes)> progress);

}  // namespace sparsekv
