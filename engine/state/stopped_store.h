// Looks at a save, or at the data directory of a stopped store, and changes neither.
#pragma once

#include "engine/state/recovery_point.h"

namespace sparsekv {

bool IsDataDirectory(const Files& files, const Path& directory);

// No store can open the directory while this lives.
struct StoppedStore {
  Path root;
  std::unique_ptr<FileLock> lock;
  RecoveryPoint point;
};

StatusOr<StoppedStore> HoldStoppedStore(const Files& files, const Path& directory);

struct DirectorySummary {
  bool is_save = false;
  // For a data directory, as of its recovery point.
  SavedVariables variables;
  uint64_t bytes = 0;
  std::optional<uint64_t> attachment_bytes;
  // The writes after that point, which only a store that did not close leaves.
  uint64_t log_records = 0;
};

StatusOr<DirectorySummary> Summarize(const Files& files, const Path& directory);

struct Verification {
  uint64_t files = 0;
  uint64_t bytes = 0;
  std::vector<Status> problems;  // Each names its file.
};

// Reads every byte that a load or an opening could need, and counts a save's rows.
StatusOr<Verification> Verify(const Files& files, const Path& directory,
                              absl::FunctionRef<void(uint64_t bytes)> progress);

}  // namespace sparsekv
