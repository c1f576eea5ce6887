#include "engine/log/log_tail.h"

#include <algorithm>

#include "engine/log/log_format.h"

namespace sparsekv {
namespace {

template <typename T>
StatusOr<T> ReadAt(const InputFile& file, uint64_t offset) {
  T value;
  RETURN_IF_ERROR(file.Read(offset, std::as_writable_bytes(std::span(&value, 1))));
  return value;
}

}  // namespace

LogTail::LogTail(Log& log, uint64_t position) : log_(log), position_(position) {
  const MutexLock lock(log_.mutex_);
  entry_ = log_.tails_.insert(log_.tails_.end(), position);
}

LogTail::~LogTail() {
  const MutexLock lock(log_.mutex_);
  log_.tails_.erase(entry_);
}

const Log::Segment* LogTail::NextSegment() const {
  for (const std::deque<Log::Segment>* segments : {&log_.covered_, &log_.segments_}) {
    const auto found =
        std::ranges::upper_bound(*segments, position_, {}, &Log::Segment::last_position);
    if (found != segments->end())
      return found->extent.first_position <= position_ + 1 ? &*found : nullptr;
  }
  return nullptr;
}

bool LogTail::CanRead() const {
  const MutexLock lock(log_.mutex_);
  return position_ == log_.appended_ || NextSegment() != nullptr;
}

bool LogTail::AwaitRecord(std::chrono::milliseconds timeout) {
  MutexLock lock(log_.mutex_);
  *entry_ = position_;
  const auto done = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(log_.mutex_) {
    return stopped_ || log_.appended_ > position_;
  };
  return (done() || log_.grown_.wait_for(lock, timeout, done)) && !stopped_;
}

void LogTail::Stop() {
  const MutexLock lock(log_.mutex_);
  stopped_ = true;
  log_.grown_.notify_all();
}

Status LogTail::Open(uint64_t first_position) {
  const Path path = log_.directory_ / SegmentName(first_position);
  first_position_ = 0;
  ASSIGN_OR_RETURN(file_, log_.files_.Open(path));
  ASSIGN_OR_RETURN(const auto header, ReadAt<SegmentHeader>(*file_, 0));
  if (header.checksum != header.Expected() || header.version != kLogFormat.version)
    return DataLoss("{} is damaged, or has an older version", path.native());
  run_ = header.run;
  offset_ = sizeof header;
  for (uint64_t skipped = first_position; skipped <= position_; ++skipped) {
    ASSIGN_OR_RETURN(const auto record, ReadAt<RecordHeader>(*file_, offset_));
    offset_ += sizeof record + record.body_bytes;
  }
  first_position_ = first_position;
  return OkStatus();
}

StatusOr<LogTail::Records> LogTail::Read(size_t most_bytes) {
  LogSegment extent;
  {
    const MutexLock lock(log_.mutex_);
    *entry_ = position_;
    const Log::Segment* segment = NextSegment();
    if (segment == nullptr) return Aborted("the log no longer has record {}", position_ + 1);
    extent = segment->extent;
  }
  if (extent.first_position != first_position_) RETURN_IF_ERROR(Open(extent.first_position));

  // Find where the last record that fits ends.
  Records records{.batch = {.first = {run_, position_ + 1}}, .last_position = position_};
  uint64_t end = offset_;
  while (end < extent.valid_bytes) {
    ASSIGN_OR_RETURN(const auto header, ReadAt<RecordHeader>(*file_, end));
    if (header.checksum != header.Expected({run_, records.last_position + 1})) break;
    const uint64_t next = end + sizeof header + header.body_bytes;
    if (end != offset_ && next - offset_ > most_bytes) break;
    end = next;
    ++records.last_position;
  }
  if (end == offset_) {
    return DataLoss("{} is damaged at record {}",
                    (log_.directory_ / SegmentName(first_position_)).native(), position_ + 1);
  }
  records.memory = std::make_shared<Buffer<std::byte>>(end - offset_);
  RETURN_IF_ERROR(file_->Read(offset_, records.memory->span()));
  records.batch.bytes = records.memory->span();
  offset_ = end;
  position_ = records.last_position;
  return records;
}

}  // namespace sparsekv
