#include "engine/state/data_directory.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/interrupt.h"
#include "base/logging.h"
#include "base/sizes.h"
#include "engine/log/log_format.h"
#include "engine/save/manifest.h"
#include "engine/state/replay_lookahead.h"

namespace sparsekv {
namespace {

constexpr std::chrono::seconds kTick{1};
// A recovery point writes about as many bytes as there are in memory. Letting the log grow to this
// multiple first keeps recovery points a small share of all disk writes.
constexpr uint64_t kLogToMemoryRatio = 3;
constexpr uint64_t kMinLogBytesPerPoint = 64 * kMiB;
// Writes wait once the log is this many times as long as is due.
constexpr double kMostLogFullness = 2;
constexpr std::chrono::seconds kLongestRetryPause{30};
// A recovery point may use up all of the reserve that it borrows. Hold back enough to reopen the
// store and drop another variable.
constexpr uint64_t kReserveKeptFromPoints = 2 * kMiB;
// A new backup starts from a new recovery point if the log is fuller than this.
constexpr double kMostFullnessToCopy = 0.25;
// The log that is kept for a backup that is catching up: this multiple of the rows' bytes, or the
// least amount. Beyond that, the backup starts over.
constexpr uint64_t kKeptLogToRowsRatio = 4;
constexpr uint64_t kLeastKeptLogBytes = 4 * kGiB;

uint64_t LogBytesIn(const Path& root) {
  uint64_t bytes = 0;
  std::error_code error;
  for (const auto& file : std::filesystem::directory_iterator(root / kLogDirectory, error)) {
    if (const uint64_t size = file.file_size(error); !error) bytes += size;
  }
  return bytes;
}

// The number of bytes past the log's last valid record.
uint64_t TornBytes(const LogContents& contents) {
  uint64_t bytes = 0;
  if (!contents.segments.empty())
    bytes += contents.segments.back().bytes - contents.segments.back().valid_bytes;
  for (const LogSegment& segment : contents.unused)
    bytes += segment.first_position > contents.last_position ? segment.bytes : 0;
  return bytes;
}

Status CheckIsNoCopy(const Files& files, const Path& root) {
  const Path server = IsStoreFolder(root.filename().native()) ? root.parent_path() : root;
  ASSIGN_OR_RETURN(const bool is_copy, files.Exists(server / kCopyFile));
  if (!is_copy) return OkStatus();
  return FailedPrecondition(
      "{} belongs to a cluster under etcd, and changing it alone would spoil it as a copy. Give "
      "--etcd and --cluster, or open it read-only. To take it out of that cluster for good, "
      "delete its {}",
      server.native(), kCopyFile);
}

}  // namespace

StatusOr<std::unique_ptr<DataDirectory>> DataDirectory::Open(const Options& options) {
  std::error_code error;
  Path root =
      std::filesystem::weakly_canonical(std::filesystem::absolute(options.store.dir, error), error);
  if (error) return IoError("{}: {}", options.store.dir, error.message());
  RETURN_IF_ERROR(options.tiers.files.CreateDirectories(root));
  if (!options.as_backup) {
    RETURN_IF_ERROR(CheckIsNoCopy(options.tiers.files, root));
    ASSIGN_OR_RETURN(root, FindStore(options.tiers.files, root));
  }
  auto directory = std::make_unique<DataDirectory>(options, root);
  RETURN_IF_ERROR(directory->Lock());
  RETURN_IF_ERROR(directory->MakeFilesPrivate());
  RETURN_IF_ERROR(directory->Recover());
  if (!options.as_backup) RETURN_IF_ERROR(directory->StartRun(nullptr));
  DataDirectory& self = *directory;
  self.syncer_ = std::make_unique<Periodic>(kTick, [&self] { self.SyncLog(); });
  self.point_maker_ = std::make_unique<Periodic>(kTick, [&self] {
    self.MakePointIfDue();
    self.reserve_.Fill();
    if (!self.kept_for_backups_) return;
    const MutexLock lock(self.making_mutex_);
    self.RemoveCovered();
  });
  return directory;
}

DataDirectory::DataDirectory(const Options& options, Path root)
    : options_(options), files_(options_.tiers.files), root_(std::move(root)) {}

bool DataDirectory::Owns(const Path& path) const {
  const std::string first = *(path.lexically_relative(root_) / "").begin();
  return first == "." || IsStoresDirectory(first);
}

Status DataDirectory::Lock() {
  ASSIGN_OR_RETURN(const bool has_manifest, files_.Exists(root_ / kManifestFile));
  ASSIGN_OR_RETURN(const bool has_point, files_.Exists(root_ / kRecoveryFile));
  if (has_manifest && !has_point) {
    return InvalidArgument(
        "{} is a save, not a data directory; load it into a store, or open it read-only",
        root_.native());
  }
  ASSIGN_OR_RETURN(const bool has_lock_file, files_.Exists(root_ / kLockFile));
  if (!has_lock_file) RETURN_IF_ERROR(files_.Create(root_ / kLockFile).status());
  ASSIGN_OR_RETURN(lock_, FileLock::TryAcquire(root_ / kLockFile));
  if (!lock_) return FailedPrecondition("{} is in use by another store", root_.native());

  // Opening deletes directories with the store's names. With no recovery file, they may be someone
  // else's, so refuse to open if any is there.
  ASSIGN_OR_RETURN(const auto names, files_.List(root_));
  if (std::ranges::count(names, kRecoveryFile) != 0) return OkStatus();
  for (const std::string& name : names) {
    bool taken = name == kLiveDirectory || IsPoint(name) || IsLoad(name);
    if (name == kLogDirectory) {
      ASSIGN_OR_RETURN(const auto inside, files_.List(root_ / name));
      taken = !std::ranges::all_of(inside, [](const std::string& file) {
        return file == kSyncedFile || file == kSyncedDraftFile;
      });
    }
    if (taken) {
      return DataLoss(
          "{} is missing, but {} is there: the directory is damaged, or is not a store's",
          (root_ / kRecoveryFile).native(), name);
    }
  }
  RETURN_IF_ERROR(Log::CreateEmpty(files_, root_ / kLogDirectory));
  return CommitRecoveryPoint(files_, root_,
                             {options_.store.server_index, options_.store.server_count});
}

// Makes the store's files private to this user. The directory itself keeps its permissions if it
// also holds other things, such as saves or a project.
Status DataDirectory::MakeFilesPrivate() const {
  ASSIGN_OR_RETURN(const auto names, files_.List(root_));
  bool only_ours = true;
  for (const std::string& name : names) {
    const bool ours = IsStoresDirectory(name) || IsStoresFile(name) || IsStoreFolder(name);
    if (ours) MakePrivate(root_ / name);
    only_ours &= ours || name == "lost+found";
  }
  if (only_ours) MakePrivate(root_);
  return OkStatus();
}

Status DataDirectory::Recover() {
  ASSIGN_OR_RETURN(const RecoveryPoint point, ReadRecoveryPoint(files_, root_));
  const LargeScaleKV::Options& store = options_.store;
  if (point.server_index != store.server_index || point.server_count != store.server_count) {
    return InvalidArgument(
        "{} belongs to server {} of {}, not {} of {}; to change the number of servers, save and "
        "load, or resize under etcd",
        root_.native(), point.server_index, point.server_count, store.server_index,
        store.server_count);
  }
  {
    const MutexLock lock(making_mutex_);
    last_number_ = saved_number_ = point.number;
    saved_position_ = point.position;
  }
  {
    const MutexLock lock(last_point_mutex_);
    last_files_ = point.rocksdb_files;
    last_work_ = {.log_records = point.position};
  }
  // The last process may have died after renaming the recovery file, but before syncing the rename.
  RETURN_IF_ERROR(files_.SyncDirectory(root_));

  TierOptions tier_options = options_.tiers;
  tier_options.directory = root_ / kLiveDirectory;
  const auto open_tiers = [&]() -> Status {
    ASSIGN_OR_RETURN(auto tiers, Tiers::Open(tier_options));
    state_ = std::make_unique<StoreState>(std::move(tiers));
    return OkStatus();
  };
  RETURN_IF_ERROR(EvenOnFullDisk(
      [&] { return RestoreDiskTier(files_, root_, point, tier_options.directory, open_tiers); }));
  {
    const MutexLock lock(making_mutex_);
    Note(BackgroundTask::kCleanup, RemoveOtherPoints());
  }
  reserve_.Fill();

  state_->tiers().SetRecovering(true);
  ASSIGN_OR_RETURN(const LogContents contents, RestoreAndReplay(point));
  state_->tiers().SetRecovering(false);
  ASSIGN_OR_RETURN(log_, Log::Resume(files_, root_ / kLogDirectory, contents));
  return OkStatus();
}

Status DataDirectory::StartRun(Backups* backups) {
  ASSIGN_OR_RETURN(prepared_, ReadPreparedChanges(files_, root_));
  std::erase_if(prepared_, [finished = state_->cluster().last_change](const PreparedChange& each) {
    return each.id == finished;
  });
  ASSIGN_OR_RETURN(std::vector<std::string> ended, files_.List(root_));
  std::erase_if(ended, [&](const std::string& name) {
    return !IsLoad(name) || std::ranges::count(prepared_, name, &PreparedChange::folder) != 0;
  });
  const Durability durability = options_.store.durability;
  state_->commit_order().Start(durability == Durability::kNone ? nullptr : log_.get(),
                               durability == Durability::kSync, backups);
  for (const std::string& folder : ended) TellBackupsOfRemoval(folder);
  const MutexLock lock(mutex_);
  logged_loads_ = std::move(ended);
  if (!logged_loads_.empty()) point_requested_ = true;
  return OkStatus();
}

StatusOr<LogContents> DataDirectory::RestoreAndReplay(const RecoveryPoint& point) {
  uint64_t part_rows = 0;
  uint64_t part_bytes = 0;
  for (const RecoveryPoint::Entry& entry : point.variables) {
    for (const Part& part : entry.saved.layers[0].parts) {
      part_rows += part.rows;
      part_bytes += part.file.bytes;
    }
  }
  RecoveryMeter meter(root_, part_bytes + LogBytesIn(root_), options_.on_recovery);
  const auto advancing_by = [&meter](uint64_t bytes_per_row) -> RowProgress {
    return [&meter, bytes_per_row](uint64_t rows) {
      meter.Advance(rows * bytes_per_row);
      return CheckInterrupt();
    };
  };
  RETURN_IF_ERROR(RestoreVariables(files_, root_, point, *state_,
                                   advancing_by(part_bytes / std::max<uint64_t>(part_rows, 1))));
  const RowProgress within_record = advancing_by(0);
  const auto replay = [&](Receipt place, const LogRecord& record) {
    RETURN_IF_ERROR(state_->Replay(place, record, files_, root_, within_record));
    meter.Advance(record.bytes);
    return CheckInterrupt();
  };
  ASSIGN_OR_RETURN(LogContents contents, ReplayWithLookahead(files_, root_ / kLogDirectory,
                                                             point.position, *state_, replay));
  meter.Finish();
  if (const uint64_t torn = TornBytes(contents); torn != 0) {
    LogMessage(LogLevel::kWarning,
               fmt::format("the log in {} ends after record {} with {} that were being written "
                           "when the store stopped; they are dropped",
                           root_.native(), contents.last_position, FormatSize(torn)));
  }
  return contents;
}

Status DataDirectory::EvenOnFullDisk(absl::FunctionRef<Status()> work, uint64_t kept_bytes) {
  const Status first = work();
  // An exceeded disk quota is reported as a general file error, so retry after those too.
  if (!absl::IsResourceExhausted(first) && !absl::IsInternal(first)) return first;
  const Status second = reserve_.Lend(kept_bytes, work);
  const MutexLock lock(mutex_);
  attempted_.notify_all();
  return second;
}

Status DataDirectory::RemoveOtherPoints() {
  std::set<Path> kept{RecoveryPoint{.number = saved_number_}.DirectoryIn(root_)};
  std::erase_if(pinned_, [&](const std::weak_ptr<PinnedPoint>& pin) {
    const std::shared_ptr<PinnedPoint> pinned = pin.lock();
    if (pinned) kept.insert(pinned->point.DirectoryIn(root_));
    return !pinned;
  });
  ASSIGN_OR_RETURN(const auto names, files_.List(root_));
  for (const std::string& name : names) {
    if (IsPoint(name) && !kept.contains(root_ / name))
      RETURN_IF_ERROR(files_.RemoveTree(root_ / name));
  }
  return OkStatus();
}

// If any of this fails, the next recovery point or opening finishes it.
void DataDirectory::RemoveCovered() {
  const uint64_t row_bytes = state_->tiers().pool().used() + state_->tiers().disk()->file_bytes();
  Status removed =
      log_->DeleteCovered(std::max(kLeastKeptLogBytes, kKeptLogToRowsRatio * row_bytes));
  // After a failed attempt, the recovery file may name either recovery point.
  if (saved_number_ == last_number_) removed.Update(RemoveOtherPoints());
  const bool keeps_log = log_->keeps_covered();
  kept_for_backups_ = keeps_log || !pinned_.empty();
  std::erase_if(covered_loads_, [&](const std::string& name) {
    if (keeps_log) return false;
    const Status outcome = files_.RemoveTree(root_ / name);
    removed.Update(outcome);
    return outcome.ok();
  });
  Note(BackgroundTask::kCleanup, removed);
}

StatusOr<std::shared_ptr<DataDirectory::PinnedPoint>> DataDirectory::PinRecentPoint() {
  // The log after a recovery point of version 1 may have records that backups do not take.
  ASSIGN_OR_RETURN(const RecoveryPoint last, ReadRecoveryPoint(files_, root_));
  if (last.version == 1 || LogFullness() > kMostFullnessToCopy)
    RETURN_IF_ERROR(MakeRecoveryPoint());
  const auto pinned = std::make_shared<PinnedPoint>();
  const MutexLock no_points(making_mutex_);
  ASSIGN_OR_RETURN(pinned->point, ReadRecoveryPoint(files_, root_));
  ASSIGN_OR_RETURN(pinned->recovery_file, files_.ReadAll(root_ / kRecoveryFile, kGiB));
  pinned->tail = std::make_unique<LogTail>(*log_, pinned->point.position);
  pinned_.push_back(pinned);
  return pinned;
}

Status DataDirectory::MakeRecoveryPoint() {
  const MutexLock one_at_a_time(making_mutex_);
  RecoveryPoint point{options_.store.server_index, options_.store.server_count, ++last_number_};
  // These loads were logged before the cut, so this recovery point makes their parts unnecessary.
  std::vector<std::string> loads;
  {
    const MutexLock lock(mutex_);
    loads.swap(logged_loads_);
  }
  const WorkDone work = WorkSoFar();
  Status status = WriteRecoveryPoint(files_, root_, *state_, *log_, point);
  if (status.ok()) status = CommitRecoveryPoint(files_, root_, point);
  // Remove a failed recovery point only if the recovery file surely does not name it. Otherwise
  // keep both it and the previous one until another succeeds.
  if (!status.ok() && ReadRecoveryPoint(files_, root_).value_or(point).number != point.number) {
    Note(BackgroundTask::kCleanup, files_.RemoveTree(point.DirectoryIn(root_)));
  }
  if (status.ok()) {
    saved_number_ = point.number;
    saved_position_ = point.position;
    {
      const MutexLock lock(last_point_mutex_);
      last_files_ = point.rocksdb_files;
      last_work_ = work;
    }
    log_->Cover(point.position);
    std::ranges::move(std::exchange(loads, {}), std::back_inserter(covered_loads_));
    RemoveCovered();
  }
  Note(BackgroundTask::kRecoveryPoint, status);
  const MutexLock lock(mutex_);
  logged_loads_.insert(logged_loads_.end(), loads.begin(), loads.end());
  ++attempts_;
  last_attempt_ = WithContext(status, "cannot make a recovery point");
  attempted_.notify_all();
  return last_attempt_;
}

// The background thread makes it on its next tick, so that many requests share one recovery point.
void DataDirectory::RequestRecoveryPoint() { point_requested_ = skip_retry_pause_ = true; }

Status DataDirectory::TellBackups(const Json& note) {
  const Backups* backups = state_->commit_order().backups();
  return backups == nullptr || backups->standing_in() ? OkStatus() : state_->LogNote(note);
}

// A backup that misses this removes the folder when it next connects.
void DataDirectory::TellBackupsOfRemoval(const std::string& folder) {
  TellBackups({{"note", "removed"}, {"folder", folder}}).IgnoreError();
}

std::unique_ptr<ReplayParts> DataDirectory::NewReplayParts() {
  // Even without a log, a promise to server 0 must outlast a clean stop.
  if (options_.store.durability == Durability::kNone && options_.store.server_index == 0)
    return nullptr;
  const auto added = [this](const std::string& folder, const std::string& file) {
    if (state_->commit_order().backups() == nullptr) return OkStatus();
    RETURN_IF_ERROR(TellBackups({{"note", "file"}, {"folder", folder}, {"file", file}}));
    // Waiting for each file lets other writes reach the backups in between.
    return state_->commit_order().Acknowledge().status();
  };
  return std::make_unique<ReplayParts>(
      files_, root_,
      ReplayParts::Listener{added, std::bind_front(&DataDirectory::TellBackupsOfRemoval, this)});
}

void DataDirectory::RemoveReplayParts(const std::string& folder, bool may_have_parts) {
  TellBackupsOfRemoval(folder);
  if (!may_have_parts && files_.RemoveTree(root_ / folder).ok()) return;
  // Should the file stay, a restart finds the change in doubt again, and a client clears that.
  files_.Remove(root_ / folder / kPreparedFile).IgnoreError();
  {
    const MutexLock lock(mutex_);
    logged_loads_.push_back(folder);
  }
  RequestRecoveryPoint();
}

WorkDone DataDirectory::WorkSoFar() {
  return {state_->commit_order().ledger().Latest().position, state_->tiers().spilled_keys_written(),
          state_->tiers().disk()->reads()};
}

double DataDirectory::LogFullness() {
  const uint64_t logged = log_->bytes();
  const uint64_t bytes = logged - std::min<uint64_t>(logged, unapplied_bytes_);
  if (options_.log_bytes_per_point != 0)
    return static_cast<double>(bytes) / static_cast<double>(options_.log_bytes_per_point);
  if (bytes == 0) return 0;
  const size_t memory = state_->tiers().pool().used();
  const uint64_t most_bytes = std::max(kMinLogBytesPerPoint, kLogToMemoryRatio * memory);
  const MutexLock lock(last_point_mutex_);
  return std::max(static_cast<double>(bytes) / static_cast<double>(most_bytes),
                  EstimateReplay(last_work_, WorkSoFar(), bytes) / LongestReplay(memory));
}

bool DataDirectory::LastPointWastesDisk() {
  const DiskTier& disk = *state_->tiers().disk();
  // A recovery point writes the rows in memory, so freeing much less than that is not worth it.
  const uint64_t enough =
      std::max({disk.file_bytes(), state_->tiers().pool().used(), 2 * kMiB}) / 2;
  MutexLock lock(last_point_mutex_);
  const std::vector<StoredFile> files = last_files_;
  lock.unlock();
  return disk.ReplacedBytes(files) >= enough;
}

// After a failed sync, writes wait for the next recovery point, which makes the log unnecessary.
void DataDirectory::SyncLog() { Note(BackgroundTask::kLogSync, log_->SyncAndRecord()); }

// Failures are retried with a growing pause. Writers see them only when the log runs out of room.
void DataDirectory::MakePointIfDue() {
  if (!skip_retry_pause_.exchange(false) && std::chrono::steady_clock::now() < retry_at_) return;
  DiskTier& disk = *state_->tiers().disk();
  const bool requested =
      point_requested_.exchange(false) || (purge_unfinished_ && disk.FinishPurges());
  const bool failed_before = retry_pause_.count() != 0;
  if (!requested && !failed_before && LogFullness() <= 1 && log_->sync_failure().ok() &&
      !LastPointWastesDisk())
    return;
  const auto make = [&] {
    if (requested) purge_unfinished_ = !disk.FinishPurges();
    return MakeRecoveryPoint();
  };
  // A requested recovery point may use the reserve, because after a drop it is what frees the
  // variable's files.
  if ((requested ? EvenOnFullDisk(make, kReserveKeptFromPoints) : make()).ok()) {
    retry_pause_ = {};
  } else {
    if (requested) point_requested_ = true;
    retry_pause_ = std::clamp(2 * retry_pause_, kTick, kLongestRetryPause);
  }
  retry_at_ = std::chrono::steady_clock::now() + retry_pause_;
}

Status DataDirectory::WaitForLogRoom() {
  const auto has_room = [&] {
    return LogFullness() <= kMostLogFullness && log_->sync_failure().ok() && !reserve_.lent();
  };
  if (LogFullness() > 1) point_maker_->Wake();
  if (has_room()) return OkStatus();

  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  MutexLock lock(mutex_);
  // Ignore the outcome of the attempt in progress: it may have begun before the disk was repaired.
  const uint64_t stale_attempts = attempts_ + 1;
  while (!has_room()) {
    if (attempts_ > stale_attempts) RETURN_IF_ERROR(last_attempt_);
    if (!reserve_.lent()) skip_retry_pause_ = true;
    point_maker_->Wake();
    if (attempted_.wait_until(lock, deadline) == std::cv_status::timeout) {
      return Unavailable("waited {} s for a recovery point to shorten the log",
                         kLongestWait.count());
    }
  }
  return OkStatus();
}

bool DataDirectory::ChangedSinceLastPoint() {
  const uint64_t position = state_->commit_order().ledger().Latest().position;
  const MutexLock no_points(making_mutex_);
  const MutexLock lock(mutex_);
  return position != saved_position_ || !logged_loads_.empty() || !covered_loads_.empty();
}

Status DataDirectory::Close(bool make_point) {
  point_maker_.reset();
  syncer_.reset();
  Status status = make_point && ChangedSinceLastPoint() ? MakeRecoveryPoint() : OkStatus();
  if (log_->bytes() != 0) status.Update(log_->SyncAndRecord());
  state_.reset();
  LogIfError(files_.RemoveTree(root_ / kLiveDirectory), "files stay until the next opening");
  lock_.reset();
  return status;
}

}  // namespace sparsekv
