// The write-ahead log, a series of files called segments. Appends log records, syncs them, and
// deletes the segments that a recovery point has made unnecessary.
#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "base/mutex.h"
#include "engine/log/log_reader.h"

namespace sparsekv {

// Calls of Append and EndSegment must not overlap, which the commit lock ensures. The other methods
// may run alongside them and each other.
class Log {
 public:
  static Status CreateEmpty(const Files& files, const Path& directory);
  // Continues the log that ReadLog found. First deletes its unused segments and syncs the others.
  static StatusOr<std::unique_ptr<Log>> Resume(const Files& files, const Path& directory,
                                               const LogContents& contents);
  Log(Files files, Path directory, uint64_t position)
      : files_(std::move(files)),
        directory_(std::move(directory)),
        appended_(position),
        synced_(position) {}

  // After an error the record is not in the log, and a later Append may succeed.
  Status Append(Receipt place, const EncodedRecord& record);
  // Makes the next log record start a new segment.
  void EndSegment();

  // Makes the log durable up to `position`. Concurrent callers share one fsync. After a failed
  // fsync nobody knows what reached the disk, so Append and Sync keep failing until a recovery
  // point covers the whole log.
  Status Sync(uint64_t position);
  // Syncs the whole log, and writes the synced position to a file. Recovery uses that to tell
  // damage (before the position) from a write torn by a crash (after it). Calls must not overlap.
  Status SyncAndRecord();

  // Deletes the log records up to `position`, which must be the last of a segment.
  Status DropThrough(uint64_t position);

  uint64_t bytes() const { return bytes_; }
  Status sync_failure() const;

 private:
  struct Segment {
    LogSegment extent;
    std::shared_ptr<OutputFile> file;  // Null once the segment has ended and been synced.
    bool name_synced = false;          // Whether its directory entry is synced.
  };

  Status WriteRecord(OutputFile& file, Receipt place, const EncodedRecord& record, bool first);

  const Files files_;
  const Path directory_;
  // Used only by Append and EndSegment.
  std::shared_ptr<OutputFile> current_;
  uint64_t current_bytes_ = 0;
  std::string staging_;

  uint64_t recorded_ = 0;  // Used only by SyncAndRecord.
  std::atomic<uint64_t> bytes_ = 0;

  // Keeps calls of Sync apart from each other and from DropThrough. Held during an fsync.
  Mutex sync_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  mutable Mutex mutex_;
  std::deque<Segment> segments_ ABSL_GUARDED_BY(mutex_);
  uint64_t appended_ ABSL_GUARDED_BY(mutex_);
  uint64_t synced_ ABSL_GUARDED_BY(mutex_);
  Status sync_failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
