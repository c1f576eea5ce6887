#include "engine/data_directory.h"

#include <algorithm>

#include "engine/log_format.h"
#include "engine/manifest.h"

namespace sparsekv {
namespace {

constexpr std::string_view kLiveDirectory = "live";
constexpr std::chrono::seconds kTick{1};
// A point costs about the memory in use, so this many times that keeps it a small part of all
// writing.
constexpr uint64_t kLogToMemoryRatio = 3;
constexpr uint64_t kMinLogBytesPerPoint = 64 * kMiB;

bool IsNumbered(std::string_view name, std::string_view prefix) {
  return name.starts_with(prefix) && name.size() > prefix.size() &&
         name.find_first_not_of("0123456789", prefix.size()) == std::string_view::npos;
}

bool IsPoint(std::string_view name) { return IsNumbered(name, kPointPrefix); }
bool IsLoad(std::string_view name) { return IsNumbered(name, kLoadPrefix); }

}  // namespace

StatusOr<std::unique_ptr<DataDirectory>> DataDirectory::Open(const Options& options) {
  std::error_code error;
  const Path root =
      std::filesystem::weakly_canonical(std::filesystem::absolute(options.store.dir, error), error);
  if (error) return IoError("{}: {}", options.store.dir, error.message());
  auto directory = std::make_unique<DataDirectory>(options, root);
  RETURN_IF_ERROR(directory->Lock());
  RETURN_IF_ERROR(directory->Recover());
  DataDirectory& self = *directory;
  // Log::Sync remembers its failure for the next write, and the record of a sync may lag.
  self.syncer_ =
      std::make_unique<Periodic>(kTick, [&self] { self.log_->SyncAndRecord().IgnoreError(); });
  self.point_maker_ = std::make_unique<Periodic>(kTick, [&self] { self.MakePointIfDue(); });
  return directory;
}

DataDirectory::DataDirectory(const Options& options, Path root)
    : options_(options), files_(options_.tiers.files), root_(std::move(root)) {}

bool DataDirectory::Owns(const Path& path) const {
  const std::string first = *(path.lexically_relative(root_) / "").begin();
  return first == "." || first == kLiveDirectory || first == kLogDirectory || IsPoint(first) ||
         IsLoad(first);
}

Status DataDirectory::Lock() {
  RETURN_IF_ERROR(files_.CreateDirectories(root_));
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

  // Opening deletes files under these names, so they had better be ours.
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

Status DataDirectory::Recover() {
  ASSIGN_OR_RETURN(const RecoveryPoint point, ReadRecoveryPoint(files_, root_));
  const LargeScaleKV::Options& store = options_.store;
  if (point.server_index != store.server_index || point.server_count != store.server_count) {
    return InvalidArgument(
        "{} belongs to server {} of {}, not {} of {}; to change the number of servers, save and "
        "load",
        root_.native(), point.server_index, point.server_count, store.server_index,
        store.server_count);
  }
  last_number_ = point.number;
  saved_position_ = point.position;
  // The last process may have died between renaming the point into place and syncing that.
  RETURN_IF_ERROR(files_.SyncDirectory(root_));

  TierOptions tier_options = options_.tiers;
  tier_options.directory = root_ / kLiveDirectory;
  RETURN_IF_ERROR(RestoreDiskTier(files_, root_, point, tier_options.directory));
  ASSIGN_OR_RETURN(auto tiers, Tiers::Open(tier_options));
  core_ = std::make_unique<Core>(std::move(tiers));
  RETURN_IF_ERROR(RestoreVariables(files_, root_, point, *core_));
  RETURN_IF_ERROR(RemoveOtherPoints(point));

  const auto replay = [&](Receipt place, const LogRecord& record) {
    return core_->Replay(place, record, files_, root_);
  };
  ASSIGN_OR_RETURN(const LogContents contents,
                   ReadLog(files_, root_ / kLogDirectory, point.position, replay));
  ASSIGN_OR_RETURN(logged_loads_, files_.List(root_));
  std::erase_if(logged_loads_, [](const std::string& name) { return !IsLoad(name); });
  point_requested_ = !logged_loads_.empty();
  ASSIGN_OR_RETURN(log_, Log::Resume(files_, root_ / kLogDirectory, contents));
  core_->journal().Start(store.durability == Durability::kNone ? nullptr : log_.get(),
                         store.durability == Durability::kSync);
  return OkStatus();
}

Status DataDirectory::RemoveOtherPoints(const RecoveryPoint& current) {
  ASSIGN_OR_RETURN(const auto names, files_.List(root_));
  for (const std::string& name : names) {
    if (IsPoint(name) && root_ / name != current.DirectoryIn(root_))
      RETURN_IF_ERROR(files_.RemoveTree(root_ / name));
  }
  return OkStatus();
}

Status DataDirectory::MakeRecoveryPoint() {
  const std::lock_guard one_at_a_time(making_mutex_);
  RecoveryPoint point{options_.store.server_index, options_.store.server_count, ++last_number_};
  // These are all before the point's cut.
  std::vector<std::string> loads;
  {
    const std::lock_guard lock(mutex_);
    loads.swap(logged_loads_);
  }
  Status status = WriteRecoveryPoint(files_, root_, *core_, *log_, point);
  if (status.ok()) status = CommitRecoveryPoint(files_, root_, point);
  // If the rename may have happened, both points stay until the next one succeeds.
  if (!status.ok() && ReadRecoveryPoint(files_, root_).value_or(point).number != point.number) {
    files_.RemoveTree(point.DirectoryIn(root_)).IgnoreError();
  }
  if (status.ok()) {
    saved_position_ = point.position;
    // The next point or opening removes what these leave.
    log_->DropThrough(point.position).IgnoreError();
    RemoveOtherPoints(point).IgnoreError();
    std::erase_if(loads,
                  [&](const std::string& name) { return files_.RemoveTree(root_ / name).ok(); });
  }
  const std::lock_guard lock(mutex_);
  logged_loads_.insert(logged_loads_.end(), loads.begin(), loads.end());
  ++attempts_;
  last_attempt_ = WithContext(status, "cannot make a recovery point");
  attempted_.notify_all();
  return last_attempt_;
}

// The next tick makes it, so that many requests share one.
void DataDirectory::RequestRecoveryPoint() { point_requested_ = true; }

std::unique_ptr<KeptParts> DataDirectory::KeepParts() const {
  if (options_.store.durability == Durability::kNone) return nullptr;
  return std::make_unique<KeptParts>(files_, root_);
}

void DataDirectory::RemoveAfterNextPoint(KeptParts& parts) {
  parts.Release();
  const std::lock_guard lock(mutex_);
  logged_loads_.push_back(parts.name());
}

uint64_t DataDirectory::LogBytesPerPoint() {
  if (options_.log_bytes_per_point != 0) return options_.log_bytes_per_point;
  return std::max(kMinLogBytesPerPoint, kLogToMemoryRatio * core_->tiers().pool().used());
}

// Writers hear of a failure once the log has no more room.
void DataDirectory::MakePointIfDue() {
  if (point_requested_.exchange(false) || log_->bytes() > LogBytesPerPoint() ||
      !log_->sync_failure().ok())
    MakeRecoveryPoint().IgnoreError();
}

Status DataDirectory::WaitForLogRoom() {
  const auto has_room = [&] {
    return log_->bytes() <= 3 * LogBytesPerPoint() && log_->sync_failure().ok();
  };
  if (log_->bytes() > LogBytesPerPoint()) point_maker_->Wake();
  if (has_room()) return OkStatus();

  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  std::unique_lock lock(mutex_);
  // The attempt in progress may have failed before the disk was put right.
  const uint64_t stale_attempts = attempts_ + 1;
  while (!has_room()) {
    if (attempts_ > stale_attempts) RETURN_IF_ERROR(last_attempt_);
    point_maker_->Wake();
    if (attempted_.wait_until(lock, deadline) == std::cv_status::timeout) {
      return Unavailable("waited {} s for a recovery point to shorten the log",
                         kLongestWait.count());
    }
  }
  return OkStatus();
}

Status DataDirectory::Close() {
  point_maker_.reset();
  syncer_.reset();
  Status status;
  if (core_->journal().ledger().Latest().position != saved_position_ || !logged_loads_.empty())
    status = MakeRecoveryPoint();
  if (!status.ok()) log_->SyncAndRecord().IgnoreError();
  core_.reset();
  files_.RemoveTree(root_ / kLiveDirectory).IgnoreError();
  lock_.reset();
  return status;
}

}  // namespace sparsekv
