// Appends records to the log, syncs them, and drops those that a recovery point covers.
#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "base/mutex.h"
#include "engine/log/log_reader.h"

namespace sparsekv {

// The caller keeps Append and EndSegment apart. Everything else may run at any time.
class Log {
 public:
  static Status CreateEmpty(const Files& files, const Path& directory);
  // Goes on from what ReadLog found, which it first makes durable.
  static StatusOr<std::unique_ptr<Log>> Resume(const Files& files, const Path& directory,
                                               const LogContents& contents);
  Log(Files files, Path directory, uint64_t position)
      : files_(std::move(files)),
        directory_(std::move(directory)),
        appended_(position),
        synced_(position) {}

  // After an error the record is not in the log, and a later Append may succeed.
  Status Append(Receipt place, const EncodedRecord& record);
  // The next record starts a new file.
  void EndSegment();

  // Callers that wait together share one fsync. After one fails, nobody knows what reached the
  // disk, so Append and Sync fail until a recovery point covers the whole log.
  Status Sync(uint64_t position);
  // Syncs everything, and records how far that is, so that damage can be told from a torn tail.
  // One call at a time.
  Status SyncAndRecord();

  // `position` must end a segment.
  Status DropThrough(uint64_t position);

  uint64_t bytes() const { return bytes_; }
  Status sync_failure() const;

 private:
  struct Segment {
    LogSegment extent;
    std::shared_ptr<OutputFile> file;  // Null once it has ended and is synced.
    bool listed = false;               // Its name is durable.
  };

  Status WriteRecord(OutputFile& file, Receipt place, const EncodedRecord& record, bool first);

  const Files files_;
  const Path directory_;
  std::shared_ptr<OutputFile> current_;  // Append's own.
  uint64_t current_bytes_ = 0;           // Append's own.
  std::string staging_;                  // Append's own.
  uint64_t recorded_ = 0;                // SyncAndRecord's own.
  std::atomic<uint64_t> bytes_ = 0;

  Mutex sync_mutex_;     // Held through an fsync. Taken before mutex_.
  mutable Mutex mutex_;  // Guards the rest.
  std::deque<Segment> segments_;
  uint64_t appended_;
  uint64_t synced_;
  Status sync_failure_;
};

}  // namespace sparsekv
