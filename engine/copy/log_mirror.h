// A backup's store. It appends the primary's log records to its own log, and a thread applies them
// from there, with the code that recovery uses. So the primary never waits for a record to be
// applied, unless the backup falls behind.
#pragma once

#include "engine/state/data_directory.h"

namespace sparsekv {

// Thread-safe, but calls of Append must not overlap. The directory must have been opened as a
// backup, and must stay open until Stop has returned.
class LogMirror {
 public:
  // `on_progress` is called very often while records are applied, on the mirror's thread.
  LogMirror(DataDirectory& directory, std::function<void()> on_progress);
  ~LogMirror() { Stop(); }

  // The batch must begin just after the log's last record. Returns the new last position.
  StatusOr<uint64_t> Append(const RecordBatch& batch, bool sync);
  // For a store that a resize fills: appends a record that no other log has.
  StatusOr<uint64_t> Append(uint64_t run, const EncodedRecord& record);
  // Call it between appending these bytes and acknowledging them. If the primary's writes wait for
  // this backup, it makes them wait long enough that a failover has little left to apply.
  void Pace(uint64_t bytes, bool primary_waits);
  // Whether some record has waited more than half a second to be applied.
  bool lagging() const;
  // How long the oldest record that is not applied has waited.
  std::chrono::duration<double> lag() const;

  // Waits until every record is applied. It can be interrupted.
  Status Drain();
  // Why records are no longer applied. DataLoss means that the store's rows are wrong.
  Status failure() const;
  // Leaves the remaining records in the log. Only one thread may call it.
  void Stop();

  // Removes a change's folder, once no record needs it.
  void RemoveFolder(const std::string& folder);

 private:
  using Clock = std::chrono::steady_clock;

  // `append` adds this many bytes to the log.
  Status AppendWith(uint64_t bytes, absl::FunctionRef<Status()> append);
  Status ApplyUntilStopped();
  Status Apply(Receipt place, const LogRecord& record);
  Status ApplyChange(Receipt place, const LogRecord& record);
  bool Lags() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  DataDirectory& directory_;
  const std::function<void()> on_progress_;
  const RowProgress progress_;
  std::optional<LogTail> tail_;
  std::atomic<bool> stopping_ = false;

  mutable Mutex mutex_;
  std::condition_variable changed_;
  Status failure_ ABSL_GUARDED_BY(mutex_);
  // Both count from the mirror's start.
  uint64_t appended_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t applied_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // For each batch that is not wholly applied: appended_bytes_ after it, and when it came. Batches
  // that came close together share an entry.
  std::deque<std::pair<uint64_t, Clock::time_point>> arrivals_ ABSL_GUARDED_BY(mutex_);
  // A load or a configure is being applied. It may take minutes, and training must not wait.
  bool building_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace sparsekv
