#include "engine/log/log.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "engine/log/log_format.h"

namespace sparsekv {
namespace {

// Pieces up to this size are gathered in a buffer, since a copy costs less than a system call.
constexpr size_t kMaxStagedBytes = 64 * kKiB;
// A backup's recovery points lag behind its log, and cover only whole segments.
constexpr uint64_t kCopiedSegmentBytes = 16 * kMiB;

Status RecordSynced(const Files& files, const Path& directory, uint64_t position) {
  return files.Replace(directory / kSyncedFile, directory / kSyncedDraftFile,
                       AsBytes(Seal(kLogFormat, {{"position", position}})));
}

}  // namespace

Status Log::CreateEmpty(const Files& files, const Path& directory) {
  RETURN_IF_ERROR(files.CreateDirectories(directory));
  return RecordSynced(files, directory, 0);
}

// The records go from last to first, so that a crash leaves a log without gaps.
Status Log::CutBack(const Files& files, const Path& directory, uint64_t point, uint64_t last) {
  const auto skip = [](Receipt, const LogRecord&) { return OkStatus(); };
  ASSIGN_OR_RETURN(LogContents kept, ReadLog(files, directory, point, skip, last));
  RETURN_IF_ERROR(RecordSynced(files, directory, point));
  for (; !kept.unused.empty(); kept.unused.pop_back())
    RETURN_IF_ERROR(files.Remove(directory / SegmentName(kept.unused.back().first_position)));
  RETURN_IF_ERROR(files.SyncDirectory(directory));
  if (kept.segments.empty()) return OkStatus();
  const Path path = directory / SegmentName(kept.segments.back().first_position);
  std::error_code error;
  std::filesystem::resize_file(path, kept.segments.back().valid_bytes, error);
  return error ? IoError("{}: {}", path.native(), error.message()) : files.Sync(path);
}

StatusOr<std::unique_ptr<Log>> Log::Resume(const Files& files, const Path& directory,
                                           const LogContents& contents) {
  auto log = std::make_unique<Log>(files, directory, contents.last_position);
  for (const LogSegment& segment : contents.unused)
    RETURN_IF_ERROR(files.Remove(directory / SegmentName(segment.first_position)));
  for (const LogSegment& segment : contents.segments) {
    RETURN_IF_ERROR(files.Sync(directory / SegmentName(segment.first_position)));
    const MutexLock lock(log->mutex_);
    if (!log->segments_.empty()) log->segments_.back().last_position = segment.first_position - 1;
    log->segments_.push_back({segment, contents.last_position, nullptr, /*name_synced=*/true});
    log->bytes_ += segment.bytes;
  }
  RETURN_IF_ERROR(files.SyncDirectory(directory));
  return log;
}

Status Log::Append(Receipt place, const EncodedRecord& record) {
  RecordHeader header{record.bytes(), record.checksum()};
  header.checksum = header.Expected(place);
  return AppendPieces(place, place.position, BytesOf(header), record.pieces());
}

Status Log::Append(const RecordBatch& batch, uint64_t last_position) {
  if (current_bytes_ >= kCopiedSegmentBytes) EndSegment();
  return AppendPieces(batch.first, last_position, {}, {&batch.bytes, 1});
}

Status Log::AppendPieces(Receipt place, uint64_t last_position, Bytes head,
                         std::span<const Bytes> pieces) {
  RETURN_IF_ERROR(sync_failure());
  staging_.clear();
  const bool first = current_ == nullptr || place.run != current_run_;
  if (first) {
    EndSegment();
    ASSIGN_OR_RETURN(current_, files_.Create(directory_ / SegmentName(place.position)));
    current_bytes_ = 0;
    current_run_ = place.run;
    SegmentHeader header{.first_position = place.position, .run = place.run};
    header.checksum = header.Expected();
    staging_ += AsText(BytesOf(header));
  }
  staging_ += AsText(head);
  uint64_t added = staging_.size();
  for (const Bytes piece : pieces) added += piece.size();
  if (Status status = WritePieces(pieces); !status.ok()) {
    // A failed truncation is harmless. The next log record starts a new segment at this same log
    // position, and readers leave a segment where the next one starts.
    current_->Truncate(current_bytes_).IgnoreError();
    EndSegment();
    return status;
  }
  current_bytes_ += added;
  const MutexLock lock(mutex_);
  if (first) segments_.push_back({.extent = {.first_position = place.position}, .file = current_});
  Segment& segment = segments_.back();
  segment.extent.bytes = segment.extent.valid_bytes = current_bytes_;
  segment.last_position = appended_ = last_position;
  bytes_ += added;
  if (!tails_.empty()) grown_.notify_all();
  return OkStatus();
}

// Writes what is staged, and then the pieces.
Status Log::WritePieces(std::span<const Bytes> pieces) {
  OutputFile& file = *current_;
  const auto flush = [&] {
    const Status status = staging_.empty() ? OkStatus() : file.Append(AsBytes(staging_));
    staging_.clear();
    return status;
  };
  for (const Bytes piece : pieces) {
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

uint64_t Log::last_position() const {
  const MutexLock lock(mutex_);
  return appended_;
}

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
  // sync_mutex_ keeps Cover out, so segments_ still starts with these same segments.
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
  // Little but recovery reads synced records, so caching them would waste memory.
  DropFromPageCache(directory_ / SegmentName(newest));
  RETURN_IF_ERROR(RecordSynced(files_, directory_, synced));
  recorded_ = synced;
  return OkStatus();
}

void Log::Cover(uint64_t position) {
  const MutexLock no_sync(sync_mutex_);
  const MutexLock lock(mutex_);
  for (; !segments_.empty() && segments_.front().last_position <= position; segments_.pop_front()) {
    bytes_ -= segments_.front().extent.bytes;
    covered_.push_back(std::move(segments_.front()));
  }
  synced_ = std::max(synced_, std::min(position, appended_));
  if (position >= appended_) sync_failure_ = OkStatus();
}

bool Log::keeps_covered() const {
  const MutexLock lock(mutex_);
  return !covered_.empty();
}

Status Log::DeleteCovered(uint64_t most_kept_bytes) {
  std::vector<Segment> dropped;
  {
    const MutexLock lock(mutex_);
    uint64_t read = tails_.empty() ? UINT64_MAX : std::ranges::min(tails_);
    uint64_t unread_bytes = 0;
    for (const Segment& segment : covered_)
      unread_bytes += segment.last_position > read ? segment.extent.bytes : 0;
    if (unread_bytes > most_kept_bytes) read = UINT64_MAX;
    for (; !covered_.empty() && covered_.front().last_position <= read; covered_.pop_front())
      dropped.push_back(std::move(covered_.front()));
  }
  Status status;
  for (const Segment& segment : dropped)
    status.Update(files_.Remove(directory_ / SegmentName(segment.extent.first_position)));
  return status;
}

}  // namespace sparsekv
