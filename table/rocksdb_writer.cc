#include "table/rocksdb_writer.h"

#include <rocksdb/db.h>
#include <rocksdb/listener.h>
#include <rocksdb/version.h>

#include "base/files.h"
#include "base/threads.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using Reason = rocksdb::BackgroundErrorReason;

// RocksDB sends no event for some of the changes that we wait for, so waits also poll.
constexpr std::chrono::milliseconds kRecheckInterval{5};

}  // namespace

class RocksDbWriter::Events : public rocksdb::EventListener {
 public:
  explicit Events(BackgroundErrors& report) : report_(report) {}

  void OnBackgroundError(Reason reason, rocksdb::Status* error) override {
    const MutexLock lock(mutex_);
    last_error_ = FromRocksDb(*error);
    ++errors_;
    compaction_fails_ |= reason == Reason::kCompaction;
    report_.Note(BackgroundTask::kCompaction, last_error_);
    if (reason == Reason::kManifestWrite || reason == Reason::kManifestWriteNoWAL)
      ++deletion_holds_;
    if (error->IsIOError()) *error = rocksdb::Status::OK();
    changed_.notify_all();
  }
  void OnErrorRecoveryBegin(Reason /*reason*/, rocksdb::Status /*error*/,
                            bool* automatic) override {
    *automatic = false;
  }
  void OnFlushCompleted(rocksdb::DB* /*db*/, const rocksdb::FlushJobInfo& /*info*/) override {
    const MutexLock lock(mutex_);
    if (!compaction_fails_) report_.Note(BackgroundTask::kCompaction, OkStatus());
    changed_.notify_all();
  }
  void OnCompactionCompleted(rocksdb::DB* /*db*/, const rocksdb::CompactionJobInfo& info) override {
    const MutexLock lock(mutex_);
    if (info.status.ok() && std::exchange(compaction_fails_, false))
      report_.Note(BackgroundTask::kCompaction, OkStatus());
  }

  uint64_t errors() {
    const MutexLock lock(mutex_);
    return errors_;
  }

  // RocksDB disables file deletion once for each failed write to its manifest. Returns how many
  // times the caller must enable it again.
  uint64_t TakeDeletionHolds() {
    const MutexLock lock(mutex_);
    return std::exchange(deletion_holds_, 0);
  }

  // Waits for an event, or for kRecheckInterval. Fails if there have been more errors than
  // `known_errors`, or after `deadline`.
  Status WaitAMoment(uint64_t known_errors, Clock::time_point deadline) {
    MutexLock lock(mutex_);
    if (errors_ > known_errors) return last_error_;
    if (Clock::now() > deadline)
      return Unavailable("waited {} s for RocksDB to catch up", kLongestWait.count());
    changed_.wait_for(lock, kRecheckInterval);
    return OkStatus();
  }

 private:
  BackgroundErrors& report_;
  Mutex mutex_;  // Never call RocksDB while holding it.
  std::condition_variable changed_;
  uint64_t errors_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t deletion_holds_ ABSL_GUARDED_BY(mutex_) = 0;
  Status last_error_ ABSL_GUARDED_BY(mutex_);
  // Only a successful compaction clears it, and not a flush.
  bool compaction_fails_ ABSL_GUARDED_BY(mutex_) = false;
};

uint64_t Property(rocksdb::DB& db, const std::string& name) {
  uint64_t value = 0;
  db.GetIntProperty(name, &value);
  return value;
}

RocksDbWriter::RocksDbWriter(BackgroundErrors& report)
    : events_(std::make_shared<Events>(report)) {}

std::shared_ptr<rocksdb::EventListener> RocksDbWriter::listener() const { return events_; }

Status RocksDbWriter::Write(rocksdb::DB& db, rocksdb::WriteBatch& batch) {
  const MutexLock lock(mutex_);
  if (events_->errors() != errors_cleared_) RETURN_IF_ERROR(FlushLocked(db));
  const size_t memtable_limit = 2 * db.GetOptions().write_buffer_size;
  rocksdb::WriteOptions options;
  options.disableWAL = true;
  options.memtable_insert_hint_per_batch = true;
  options.no_slowdown = true;
  for (const auto deadline = Clock::now() + kLongestWait;;) {
    if (Property(db, rocksdb::DB::Properties::kCurSizeAllMemTables) < memtable_limit ||
        Property(db, rocksdb::DB::Properties::kNumImmutableMemTable) == 0) {
      const rocksdb::Status status = db.Write(options, &batch);
      if (!status.IsIncomplete()) return FromRocksDb(status);
    }
    RETURN_IF_ERROR(events_->WaitAMoment(errors_cleared_, deadline));
  }
}

Status RocksDbWriter::Flush(rocksdb::DB& db) { return FlushAndHold(db).status(); }

StatusOr<std::unique_lock<std::mutex>> RocksDbWriter::FlushAndHold(rocksdb::DB& db) {
  MutexLock lock(mutex_);
  RETURN_IF_ERROR(FlushLocked(db));
  return lock;
}

void RocksDbWriter::WaitForRoomAtLevel0(rocksdb::DB& db) {
  const uint64_t known_errors = events_->errors();
  const auto deadline = Clock::now() + kLongestWait;
  const int most_files = db.GetOptions().level0_slowdown_writes_trigger;
  const std::string property = rocksdb::DB::Properties::kNumFilesAtLevelPrefix + "0";
  for (std::string files; db.GetProperty(property, &files) && std::stoi(files) >= most_files;) {
    if (!events_->WaitAMoment(known_errors, deadline).ok()) return;
  }
}

Status RocksDbWriter::FlushLocked(rocksdb::DB& db) {
  const uint64_t known_errors = events_->errors();
  for (uint64_t holds = events_->TakeDeletionHolds(); holds > 0; --holds) {
#if ROCKSDB_MAJOR >= 9
    db.EnableFileDeletions().PermitUncheckedError();
#else
    db.EnableFileDeletions(/*force=*/false).PermitUncheckedError();
#endif
  }
  rocksdb::FlushOptions options;
  options.wait = false;
  options.allow_write_stall = true;
  const auto deadline = Clock::now() + kLongestWait;
  rocksdb::Status started;
  while ((started = db.Flush(options)).IsTryAgain())
    RETURN_IF_ERROR(events_->WaitAMoment(known_errors, deadline));
  RETURN_IF_ERROR(FromRocksDb(started));
  while (Property(db, rocksdb::DB::Properties::kNumImmutableMemTable) > 0) {
    RETURN_IF_ERROR(events_->WaitAMoment(known_errors, deadline));
  }
  errors_cleared_ = known_errors;
  return OkStatus();
}

}  // namespace sparsekv
