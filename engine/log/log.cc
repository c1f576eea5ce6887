#include "engine/log/log.h"

#include <nlohmann/json.hpp>

#include "engine/log/log_format.h"

namespace sparsekv {
namespace {

// Pieces up to this size are gathered in a buffer, since a copy costs less than a system call.
constexpr size_t kMaxStagedBytes = 64 * kKiB;

Status RecordSynced(const Files& files, const Path& directory, uint64_t position) {
  return files.Replace(directory / kSyncedFile, directory / kSyncedDraftFile,
                       AsBytes(Seal(kLogFormat, {{"position", position}})));
}

}  // namespace

Status Log::CreateEmpty(const Files& files, const Path& directory) {
  RETURN_IF_ERROR(files.CreateDirectories(directory));
  return RecordSynced(files, directory, 0);
}

StatusOr<std::unique_ptr<Log>> Log::Resume(const Files& files, const Path& directory,
                                           const LogContents& contents) {
  auto log = std::make_unique<Log>(files, directory, contents.last_position);
  for (const LogSegment& segment : contents.unused)
    RETURN_IF_ERROR(files.Remove(directory / SegmentName(segment.first_position)));
  for (const LogSegment& segment : contents.segments) {
    RETURN_IF_ERROR(files.Sync(directory / SegmentName(segment.first_position)));
    const MutexLock lock(log->mutex_);
    log->segments_.push_back({.extent = segment, .name_synced = true});
    log->bytes_ += segment.bytes;
  }
  RETURN_IF_ERROR(files.SyncDirectory(directory));
  return log;
}

Status Log::Append(Receipt place, const EncodedRecord& record) {
  RETURN_IF_ERROR(sync_failure());
  const bool first = current_ == nullptr;
  if (first) {
    ASSIGN_OR_RETURN(current_, files_.Create(directory_ / SegmentName(place.position)));
    current_bytes_ = 0;
  }
  if (Status status = WriteRecord(*current_, place, record, first); !status.ok()) {
    // A failed truncation is harmless. The next log record starts a new segment at this same log
    // position, and readers leave a segment where the next one starts.
    current_->Truncate(current_bytes_).IgnoreError();
    EndSegment();
    return status;
  }
  const uint64_t added =
      (first ? sizeof(SegmentHeader) : 0) + sizeof(RecordHeader) + record.bytes();
  current_bytes_ += added;
  const MutexLock lock(mutex_);
  if (first) segments_.push_back({.extent = {.first_position = place.position}, .file = current_});
  segments_.back().extent.bytes += added;
  bytes_ += added;
  appended_ = place.position;
  return OkStatus();
}

Status Log::WriteRecord(OutputFile& file, Receipt place, const EncodedRecord& record, bool first) {
  staging_.clear();
  if (first) {
    SegmentHeader header{.first_position = place.position, .run = place.run};
    header.checksum = header.Expected();
    staging_ += AsText(BytesOf(header));
  }
  RecordHeader header{record.bytes(), record.checksum()};
  header.checksum = header.Expected(place);
  staging_ += AsText(BytesOf(header));

  const auto flush = [&] {
    const Status status = staging_.empty() ? OkStatus() : file.Append(AsBytes(staging_));
    staging_.clear();
    return status;
  };
  for (const Bytes piece : record.pieces()) {
    if (piece.size() > kMaxStagedBytes || staging_.size() > kMaxStagedBytes)
      RETURN_IF_ERROR(flush());
    if (piece.size() > kMaxStagedBytes) {
      RETURN_IF_ERROR(file.Append(piece));
    } else {
      staging_ += AsText(piece);
    }
  }
  return flush();
}

void Log::EndSegment() { current_.reset(); }

Status Log::sync_failure() const {
  const MutexLock lock(mutex_);
  return sync_failure_;
}

Status Log::Sync(uint64_t position) {
  const MutexLock one_at_a_time(sync_mutex_);
  MutexLock lock(mutex_);
  if (synced_ >= std::min(position, appended_)) return OkStatus();
  RETURN_IF_ERROR(sync_failure_);
  const uint64_t target = appended_;
  const std::deque<Segment> segments = segments_;
  lock.unlock();

  Status status;
  for (const Segment& segment : segments) {
    if (status.ok() && segment.file) status = segment.file->Sync();
  }
  if (status.ok() && !segments.back().name_synced) status = files_.SyncDirectory(directory_);

  lock.lock();
  if (!status.ok()) return sync_failure_ = WithContext(status, "the log could not be synced");
  synced_ = target;
  // sync_mutex_ keeps DropThrough out, so segments_ still starts with these same segments.
  for (size_t i = 0; i + 1 < segments.size(); ++i) segments_[i].file.reset();
  segments_[segments.size() - 1].name_synced = true;
  return OkStatus();
}

Status Log::SyncAndRecord() {
  RETURN_IF_ERROR(Sync(UINT64_MAX));
  MutexLock lock(mutex_);
  const uint64_t synced = synced_;
  const uint64_t newest = segments_.empty() ? 0 : segments_.back().extent.first_position;
  lock.unlock();
  if (synced == recorded_) return OkStatus();
  // Only recovery reads the log, so caching it would waste memory.
  DropFromPageCache(directory_ / SegmentName(newest));
  RETURN_IF_ERROR(RecordSynced(files_, directory_, synced));
  recorded_ = synced;
  return OkStatus();
}

Status Log::DropThrough(uint64_t position) {
  std::vector<Segment> dropped;
  {
    const MutexLock no_sync(sync_mutex_);
    const MutexLock lock(mutex_);
    for (; !segments_.empty() && segments_.front().extent.first_position <= position;
         segments_.pop_front()) {
      bytes_ -= segments_.front().extent.bytes;
      dropped.push_back(std::move(segments_.front()));
    }
    synced_ = std::max(synced_, std::min(position, appended_));
    if (position >= appended_) sync_failure_ = OkStatus();
  }
  Status status;
  for (const Segment& segment : dropped)
    status.Update(files_.Remove(directory_ / SegmentName(segment.extent.first_position)));
  return status;
}

}  // namespace sparsekv
