// The write-ahead log, a series of files called segments. Appends log records, syncs them, and
// deletes the segments that a recovery point has made unnecessary.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <memory>

#include "base/mutex.h"
#include "engine/log/log_reader.h"
#include "engine/log/record_batch.h"

namespace sparsekv {

// Calls of Append and EndSegment must not overlap, which the commit lock ensures. The other methods
// may run alongside them and each other.
class Log {
 public:
  static Status CreateEmpty(const Files& files, const Path& directory);
  // Removes the records after position `last` from a log that is not open. Its recovery point is at
  // `point`, which is no later.
  static Status CutBack(const Files& files, const Path& directory, uint64_t point, uint64_t last);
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
  // Appends records that another log has, the last of which has this position.
  Status Append(const RecordBatch& batch, uint64_t last_position);
  // Makes the next log record start a new segment.
  void EndSegment();

  // Makes the log durable up to `position`. Concurrent callers share one fsync. After a failed
  // fsync nobody knows what reached the disk, so Append and Sync keep failing until a recovery
  // point covers the whole log.
  Status Sync(uint64_t position);
  // Syncs the whole log, and writes the synced position to a file. Recovery uses that to tell
  // damage (before the position) from a write torn by a crash (after it). Calls must not overlap.
  Status SyncAndRecord();

  // Notes that a recovery point covers the records up to `position`. The segment that has that
  // record must have ended.
  void Cover(uint64_t position);
  // Deletes the covered segments. It keeps those that a LogTail has yet to read, unless they take
  // more than `most_kept_bytes`.
  Status DeleteCovered(uint64_t most_kept_bytes);
  bool keeps_covered() const;

  // Without the covered segments.
  uint64_t bytes() const { return bytes_; }
  uint64_t last_position() const;
  Status sync_failure() const;

 private:
  friend class LogTail;

  struct Segment {
    LogSegment extent;
    uint64_t last_position = 0;
    std::shared_ptr<OutputFile> file;  // Null once the segment has ended and been synced.
    bool name_synced = false;          // Whether its directory entry is synced.
  };

  // `head` and `pieces` together are the records from `place` to `last_position`.
  Status AppendPieces(Receipt place, uint64_t last_position, Bytes head,
                      std::span<const Bytes> pieces);
  Status WritePieces(std::span<const Bytes> pieces);

  const Files files_;
  const Path directory_;
  // Used only by Append and EndSegment.
  std::shared_ptr<OutputFile> current_;
  uint64_t current_bytes_ = 0;
  uint64_t current_run_ = 0;
  std::string staging_;

  uint64_t recorded_ = 0;  // Used only by SyncAndRecord.
  std::atomic<uint64_t> bytes_ = 0;

  // Keeps calls of Sync apart from each other and from Cover. Held during an fsync.
  Mutex sync_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  mutable Mutex mutex_;
  std::deque<Segment> segments_ ABSL_GUARDED_BY(mutex_);
  std::deque<Segment> covered_ ABSL_GUARDED_BY(mutex_);
  // The position of the last record that each LogTail has read.
  std::list<uint64_t> tails_ ABSL_GUARDED_BY(mutex_);
  std::condition_variable grown_;
  uint64_t appended_ ABSL_GUARDED_BY(mutex_);
  uint64_t synced_ ABSL_GUARDED_BY(mutex_);
  Status sync_failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
