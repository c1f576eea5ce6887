#include "table/compactor.h"

#include <absl/cleanup/cleanup.h>
#include <rocksdb/convenience.h>
#include <rocksdb/db.h>
#include <rocksdb/listener.h>
#include <rocksdb/version.h>

#include <algorithm>

#include "base/files.h"
#include "base/threads.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;

// So that a drain, a merge of large runs and one of small runs need not wait for each other.
constexpr size_t kWorkers = 3;
// A merge is short if it has less than this many times the bytes of a new run.
constexpr uint64_t kShortMerge = 32;
constexpr int kHighLevel = kLevels - 24;
constexpr uint64_t kFileBytes = 64 * kMiB;
// One compaction may take half of the database, within these limits.
constexpr uint64_t kSmallSliceBytes = 1 * kGiB;
constexpr uint64_t kLargestSliceBytes = 16 * kGiB;

// A failed merge may have filled the disk for a moment, so the next try waits ten times as long as
// it took, within these limits.
constexpr Clock::duration kShortestPause = std::chrono::milliseconds(200);
constexpr Clock::duration kLongestPause = std::chrono::minutes(1);

uint64_t SizeOf(std::span<const DiskFile> files) {
  uint64_t bytes = 0;
  for (const DiskFile& file : files) bytes += file.bytes;
  return bytes;
}

}  // namespace

std::vector<DiskFile> ListFiles(rocksdb::DB& db) {
  std::vector<rocksdb::LiveFileMetaData> live;
  db.GetLiveFilesMetaData(&live);
  std::vector<DiskFile> files;
  files.reserve(live.size());
  for (const rocksdb::LiveFileMetaData& file : live) {
    files.push_back({file.relative_filename, file.level,
                     DiskKey::PositionOf(file.smallestkey.data()),
                     DiskKey::PositionOf(file.largestkey.data()), file.size, file.num_entries,
                     file.num_deletions, file.being_compacted});
  }
  return files;
}

class Compactor::ErrorHider : public rocksdb::EventListener {
 public:
  explicit ErrorHider(std::atomic<uint64_t>& deletion_holds) : deletion_holds_(deletion_holds) {}

  void OnBackgroundError(rocksdb::BackgroundErrorReason reason, rocksdb::Status* error) override {
    using enum rocksdb::BackgroundErrorReason;
    if (reason == kManifestWrite || reason == kManifestWriteNoWAL) ++deletion_holds_;
    *error = rocksdb::Status::OK();
  }
  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason /*reason*/, rocksdb::Status /*error*/,
                            bool* automatic) override {
    *automatic = false;
  }

 private:
  std::atomic<uint64_t>& deletion_holds_;
};

void Compactor::Install(rocksdb::Options& options) {
  options.disable_auto_compactions = true;
  options.num_levels = kLevels;
  options.level_compaction_dynamic_level_bytes = false;
  // RocksDB computes sizes for every level from these, and its defaults would overflow.
  options.max_bytes_for_level_multiplier = 1;
  options.listeners.push_back(std::make_shared<ErrorHider>(deletion_holds_));
  cutter_.Install(options);
}

void Compactor::Stop() {
  MutexLock lock(mutex_);
  stopping_ = true;
  std::vector<std::thread> workers = std::move(workers_);
  lock.unlock();
  changed_.notify_all();
  if (db_ != nullptr) rocksdb::CancelAllBackgroundWork(db_, /*wait=*/false);
  for (std::thread& worker : workers) worker.join();
}

Status Compactor::Add(const std::vector<std::string>& paths, uint64_t bytes, bool loading) {
  RETURN_IF_ERROR(WaitForRoom(bytes, loading));
  rocksdb::IngestExternalFileOptions options;
  options.move_files = true;
  options.write_global_seqno = false;
  options.verify_checksums_before_ingest = true;
  options.verify_checksums_readahead_size = 256 * kKiB;
  const Status added = FromRocksDb(db_->IngestExternalFile(paths, options));
  AllowDeletions();
  RETURN_IF_ERROR(added);
  StartMerging(loading);
  return OkStatus();
}

void Compactor::EndLoading() {
  const MutexLock lock(mutex_);
  loading_ = false;
  changed_.notify_all();
}

void Compactor::StartMerging(bool loading) {
  const MutexLock lock(mutex_);
  loading_ = loading;
  while (!stopping_ && workers_.size() < kWorkers)
    workers_.emplace_back(&Compactor::MergeUntilStopped, this);
  changed_.notify_all();
}

// A run that arrives during a merge of the newest runs stays above their levels, and so do all that
// follow it. So once the stack is high, a new run waits for such a merge, if that is short.
bool Compactor::HasRoom(uint64_t bytes) {
  const std::vector<DiskFile> files = ListFiles(*db_);
  int top = kBottomLevel;
  for (const DiskFile& file : files) top = std::min(top, file.level);
  const bool short_merge = merging_bytes_[top] != 0 && merging_bytes_[top] < kShortMerge * bytes;
  return CountRuns(files) < kMaxRuns && !(short_merge && top < kHighLevel);
}

Status Compactor::WaitForRoom(uint64_t bytes, bool loading) {
  MutexLock lock(mutex_);
  if (HasRoom(bytes)) return OkStatus();
  ++waits_for_room_;
  const uint64_t known_failures = failures_;
  lock.unlock();
  StartMerging(loading);
  lock.lock();
  for (const auto deadline = Clock::now() + kLongestWait; !HasRoom(bytes);) {
    // One merge may fail while another makes room, so wait until none is running.
    if (failures_ > known_failures && busy_.count() == workers_pausing_) return last_failure_;
    if (changed_.wait_until(lock, deadline) == std::cv_status::timeout)
      return Unavailable("waited {} s for RocksDB's files to be merged", kLongestWait.count());
  }
  return OkStatus();
}

void Compactor::MergeUntilStopped() {
  MutexLock lock(mutex_);
  while (!stopping_) {
    std::vector<DiskFile> files = ListFiles(*db_);
    const std::optional<Merge> merge = PlanMerge(files, busy_, /*lazy=*/loading_);
    if (!merge) {
      if (busy_.none()) errors_.Note(BackgroundTask::kCompaction, OkStatus());
      changed_.wait(lock);
      continue;
    }
    busy_ |= merge->levels();
    std::erase_if(files, [&](const DiskFile& file) { return !merge->levels()[file.level]; });
    const auto sizes = std::span(merging_bytes_).first(merge->output + 1).subspan(merge->top);
    std::ranges::fill(sizes, SizeOf(files));
    lock.unlock();
    const Clock::time_point start = Clock::now();
    const Status status = Run(*merge);
    lock.lock();
    busy_ &= ~merge->levels();
    std::ranges::fill(sizes, 0);
    changed_.notify_all();
    if (stopping_) return;
    if (status.ok()) {
      if (workers_pausing_ == 0) errors_.Note(BackgroundTask::kCompaction, status);
      continue;
    }
    Clock::duration pause = kShortestPause;
    if (!absl::IsAborted(status)) {
      errors_.Note(BackgroundTask::kCompaction, last_failure_ = status);
      ++failures_;
      pause = std::clamp(10 * (Clock::now() - start), kShortestPause, kLongestPause);
    }
    // Keeping the output level stops the other workers from repeating this merge, and leaves them
    // free to merge the levels above it.
    busy_.set(merge->output);
    ++workers_pausing_;
    changed_.wait_for(lock, pause,
                      [&, waits = waits_for_room_]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
                        return stopping_ || waits_for_room_ != waits;
                      });
    --workers_pausing_;
    busy_.reset(merge->output);
  }
}

Status Compactor::Run(Merge merge) {
  cutter_.Set(FindFences(ListFiles(*db_)));
  if (merge.top == 0) RETURN_IF_ERROR(EmptyLevel0());
  merge.top = std::max(merge.top, 1);
  // New files may land in the merge's levels, so each slice comes from a fresh list.
  for (DiskPosition from = 0;;) {
    RETURN_IF_ERROR(CutAtFencesIfTooLarge(merge, from));
    const std::vector<DiskFile> slice = NextSlice(ListFiles(*db_), merge, from);
    if (slice.empty()) return OkStatus();
    RETURN_IF_ERROR(Compact(slice, merge.output));
    from = std::ranges::max(slice, {}, &DiskFile::last).last + 1;
  }
}

// Eviction's files span all fences, and so join all slices into one.
Status Compactor::CutAtFencesIfTooLarge(Merge merge, DiskPosition from) {
  const std::vector<DiskFile> all = ListFiles(*db_);
  const std::vector<DiskFile> slice = NextSlice(all, merge, from);
  if (SizeOf(slice) <= std::clamp(SizeOf(all) / 2, kSmallSliceBytes, kLargestSliceBytes))
    return OkStatus();
  const std::vector<DiskPosition> fences = cutter_.fences();
  for (const DiskFile& file : slice) {
    if (std::ranges::upper_bound(fences, file.first) != std::ranges::upper_bound(fences, file.last))
      RETURN_IF_ERROR(Compact({&file, 1}, file.level));
  }
  return OkStatus();
}

// Level 0 has files only if the stack has overflowed, or an earlier release wrote the database.
Status Compactor::EmptyLevel0() {
  std::vector<DiskFile> files = ListFiles(*db_);
  std::erase_if(files, [](const DiskFile& file) { return file.level != 0; });
  return files.empty() ? OkStatus() : Compact(files, 1);
}

Status Compactor::Rewrite(const std::function<bool(const DiskFile&)>& test) {
  // With fewer rows left, the tombstones among them may be enough for a drain.
  const absl::Cleanup plan_again = [&] {
    const MutexLock lock(mutex_);
    changed_.notify_all();
  };
  const auto in_level_0 = [&](const DiskFile& file) { return file.level == 0 && test(file); };
  if (std::ranges::any_of(ListFiles(*db_), in_level_0)) RETURN_IF_ERROR(EmptyLevel0());
  std::vector<DiskFile> files = ListFiles(*db_);
  std::erase_if(files, [&](const DiskFile& file) { return file.level == 0 || !test(file); });
  // The next try would repeat whatever this one did, so do nothing until all are free.
  if (std::ranges::any_of(files, &DiskFile::merging)) return Aborted("a merge has the files");
  for (const DiskFile& file : files) RETURN_IF_ERROR(Compact({&file, 1}, file.level));
  return OkStatus();
}

Status Compactor::Compact(std::span<const DiskFile> files, int output_level) {
  std::vector<std::string> names(files.size());
  std::ranges::transform(files, names.begin(), &DiskFile::name);
  rocksdb::CompactionOptions options;
  options.compression = rocksdb::kNoCompression;
  options.output_file_size_limit = kFileBytes;
  const uint64_t most_threads = std::clamp(std::thread::hardware_concurrency() / 2, 2U, 8U);
  options.max_subcompactions = std::clamp<uint64_t>(SizeOf(files) / kFileBytes, 1, most_threads);
  const rocksdb::Status status = db_->CompactFiles(options, names, output_level);
  AllowDeletions();
  if (status.IsAborted() || status.IsInvalidArgument() || status.IsIncomplete() ||
      status.IsShutdownInProgress())
    return Aborted("{}", status.ToString());
  return FromRocksDb(status);
}

void Compactor::AllowDeletions() {
  for (uint64_t holds = deletion_holds_.exchange(0); holds > 0; --holds) {
#if ROCKSDB_MAJOR >= 9
    db_->EnableFileDeletions().PermitUncheckedError();
#else
    db_->EnableFileDeletions(/*force=*/false).PermitUncheckedError();
#endif
  }
}

}  // namespace sparsekv
