// Keeps the failures of a store's background work for its statistics, and logs them.
#pragma once

#include <array>
#include <chrono>

#include "base/mutex.h"
#include "base/status.h"
#include "sparsekv/operations.h"

namespace sparsekv {

enum class BackgroundTask : uint8_t {
  kRecoveryPoint,
  kEviction,
  kLogSync,
  kCompaction,  // Merging RocksDB's files.
  kCleanup,     // Deleting files and rows that are no longer needed.
  kFollow,
};

// The tasks' names in statistics and metrics, in the order of BackgroundTask.
inline constexpr std::array<std::string_view, 6> kBackgroundTaskNames{
    "recovery_point", "eviction", "log_sync", "compaction", "cleanup", "follow"};

// Thread-safe.
class BackgroundErrors {
 public:
  // Call it after every attempt, successful or not. It logs when a task starts to fail and when it
  // works again, and in between at most once a minute.
  void Note(BackgroundTask task, const Status& outcome);

  // The tasks that have ever failed.
  std::vector<BackgroundError> List() const;

 private:
  struct History {
    BackgroundError error;
    std::chrono::steady_clock::time_point logged_at;
  };

  mutable Mutex mutex_;
  std::array<History, kBackgroundTaskNames.size()> tasks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
