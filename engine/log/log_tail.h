// Reads a log that is open, and follows it as it grows.
#pragma once

#include "engine/log/log.h"

namespace sparsekv {

// The log keeps the records that a tail has yet to read, within a limit. The log must outlive the
// tail. Not thread-safe, except for Stop.
class LogTail {
 public:
  // It begins with the record after `position`.
  LogTail(Log& log, uint64_t position);
  LogTail(const LogTail&) = delete;
  LogTail& operator=(const LogTail&) = delete;
  ~LogTail();

  // Whether the log still has every record that is left to read.
  bool CanRead() const;
  // Returns false if no record has come within the timeout, and at once after Stop.
  bool AwaitRecord(std::chrono::milliseconds timeout);
  void Stop();

  struct Records {
    RecordBatch batch;
    uint64_t last_position = 0;
    std::shared_ptr<Buffer<std::byte>> memory;  // Has the batch's bytes.
  };
  // Returns at least one record, and more while they fit in `most_bytes`. They count as read when
  // the tail next waits or reads, so that the files that they name are kept until then.
  StatusOr<Records> Read(size_t most_bytes);

  uint64_t position() const { return position_; }

 private:
  const Log::Segment* NextSegment() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(log_.mutex_);
  Status Open(uint64_t first_position);

  Log& log_;
  std::list<uint64_t>::iterator entry_;  // In Log::tails_.
  bool stopped_ ABSL_GUARDED_BY(log_.mutex_) = false;
  uint64_t position_;
  // The segment that has the next record, and the record's place in it.
  std::unique_ptr<InputFile> file_;
  uint64_t first_position_ = 0;
  uint64_t run_ = 0;
  uint64_t offset_ = 0;
};

}  // namespace sparsekv
