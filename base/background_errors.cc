#include "base/background_errors.h"

#include "base/logging.h"

namespace sparsekv {
namespace {

constexpr std::chrono::minutes kReminderInterval{1};

// In the order of BackgroundTask.
constexpr std::array<std::string_view, kBackgroundTaskNames.size()> kActivities{
    "making a recovery point", "eviction of rows to disk", "syncing the log",
    "RocksDB's compaction",    "freeing disk space",       "following the save"};

}  // namespace

void BackgroundErrors::Note(BackgroundTask task, const Status& outcome) {
  const auto index = static_cast<size_t>(task);
  const MutexLock lock(mutex_);
  auto& [error, logged_at] = tasks_[index];
  const bool was_failing = std::exchange(error.ongoing, !outcome.ok());
  if (outcome.ok()) {
    if (was_failing) LogMessage(LogLevel::kInfo, fmt::format("{} works again", kActivities[index]));
    return;
  }
  ++error.count;
  error.task = kBackgroundTaskNames[index];
  error.message = MessageOf(outcome);
  const auto now = std::chrono::steady_clock::now();
  if (was_failing && now < logged_at + kReminderInterval) return;
  logged_at = now;
  LogMessage(LogLevel::kError, fmt::format("{} failed, and will be tried again: {}",
                                           kActivities[index], error.message));
}

std::vector<BackgroundError> BackgroundErrors::List() const {
  const MutexLock lock(mutex_);
  std::vector<BackgroundError> errors;
  for (const History& task : tasks_) {
    if (task.error.count != 0) errors.push_back(task.error);
  }
  return errors;
}

}  // namespace sparsekv
