#include "rpc/replica/local_copy.h"

#include <absl/cleanup/cleanup.h>

#include "base/interrupt.h"
#include "base/logging.h"

namespace sparsekv {
namespace {

constexpr std::chrono::seconds kPauseAfterFailure{2};

}  // namespace

LocalCopy::LocalCopy(ReplicaOptions options, Path root, CopyMarker record,
                     std::shared_ptr<LiveMembership> membership, Dialer dial, Frontend frontend)
    : options_(std::move(options)),
      files_(options_.tuning.files),
      root_(std::move(root)),
      membership_(std::move(membership)),
      dial_(std::move(dial)),
      frontend_(std::move(frontend)),
      recorded_intact_(!record.intact_in.empty()),
      next_copy_(options_, root_, membership_, [this] { ++advances_; }),
      record_(std::move(record)) {}

void LocalCopy::Complete(ServerReport& report) const {
  // Others must not rely on what a restart would forget.
  report.intact &= recorded_intact_;
  const MutexLock lock(quick_mutex_);
  report.problem = MessageOf(problem_);
}

std::shared_ptr<Engine> LocalCopy::store() const {
  const MutexLock lock(quick_mutex_);
  return store_;
}

std::optional<RecoveryReport> LocalCopy::recovery() const {
  if (!recovering_ || !membership_->Read(&Membership::is_in_sync)) return std::nullopt;
  return RecoveryReport{recovery_id_, advances_, percent_};
}

void LocalCopy::NoteProblem(const Status& problem) {
  MutexLock lock(quick_mutex_);
  if (std::exchange(problem_, problem) == problem || problem.ok() || stopping_) return;
  lock.unlock();
  LogMessage(LogLevel::kError, MessageOf(problem));
}

void LocalCopy::Maintain() {
  const auto is_stopping = [this] { return stopping_.load(); };
  const InterruptScope until_stopped(is_stopping);
  const MutexLock lock(mutex_);
  if (!stopping_) Tend().IgnoreError();
}

// Returns the problem that keeps the store closed, if there is one.
Status LocalCopy::Tend() {
  if (const Status followed = FollowLayout(); !followed.ok()) {
    NoteProblem(followed);
    return followed;
  }
  if (membership_->Read(&Membership::is_surplus))
    LogIfError(DeleteRows(), "cannot delete a copy that is no longer needed");
  if (store() && !membership_->Read(&Membership::is_open))
    LogIfError(Close(/*make_point=*/false), "the store did not close cleanly");
  if (std::chrono::steady_clock::now() < retry_at_) {
    const MutexLock lock(quick_mutex_);
    return problem_;
  }
  apply_lag_ = mirror_ ? mirror_->lag() : std::chrono::duration<double>();
  Status status = mirror_ ? mirror_->failure() : OkStatus();
  if (absl::IsDataLoss(status)) {
    ++rebuilds_;
    status = WithContext(status, "its copy must be rebuilt");
    NoteProblem(status);
    LogIfError(GiveUpRows(), "cannot give up the copy");
  }
  const std::optional<uint32_t> share = membership_->Read(&Membership::ShareToOpen);
  if (status.ok() && share && record_.share == share) {
    status = Open(*share);
  } else if (status.ok() && share && membership_->Read(&Membership::MayStartBlank)) {
    status = DeleteRows();
    const bool begins_share = membership_->Read([&](const Membership& rules) {
      return rules.is_in_sync() && rules.term() == 0 && rules.share() == share;
    });
    if (status.ok()) status = Open(*share, /*has_rows=*/begins_share);
  }
  if (status.ok()) SyncIfWanted();
  if (status.ok()) status = RecordStanding();
  if (status.ok() && mirror_) status = Promote();
  if (status.ok()) return status;
  NoteProblem(status);
  Close(/*make_point=*/false).IgnoreError();
  retry_at_ = std::chrono::steady_clock::now() + kPauseAfterFailure;
  return status;
}

// Once the map has a new layout, the store that was built for it replaces the old one.
Status LocalCopy::FollowLayout() {
  const auto [cluster, layout, term] = membership_->Read([](const Membership& rules) {
    return std::tuple(rules.map().id, rules.map().layout, rules.term());
  });
  if (layout == record_.layout) return OkStatus();
  CopyMarker next{record_.cluster, record_.server, next_copy_.ShareIn(layout)};
  next.layout = layout;
  if (!next.share) {
    RETURN_IF_ERROR(DeleteRows());
    RETURN_IF_ERROR(Record(next));
    membership_->Change([&](Membership& rules) { rules.NoteSwitched(next.layout, {}, 0); });
    return OkStatus();
  }

  next.folder = StoreFolderName(cluster, layout);
  ASSIGN_OR_RETURN(next.intact_in, IntactIn(options_.store.durability));
  const std::string old_folder = record_.folder;
  Retired old = Retire();
  if (const Status recorded = Record(next); !recorded.ok()) {
    old.Close(/*make_point=*/false).IgnoreError();
    return recorded;
  }
  earlier_groups_ = next.share == 0 ? std::exchange(old.groups, nullptr) : nullptr;
  term_of_switch_ = term;
  const NextCopy::Built built = next_copy_.Take();
  if (!built.store) {
    old.Close(/*make_point=*/false).IgnoreError();
    return DeleteFolder(old_folder);
  }
  mirror_ = built.mirror;
  retry_at_ = {};
  {
    const MutexLock lock(quick_mutex_);
    store_ = built.store;
    problem_ = OkStatus();
  }
  DataDirectory& directory = *built.store->data_directory();
  // Its log has every row once more.
  directory.RequestRecoveryPoint();
  const uint64_t end = directory.log().last_position();
  membership_->Change([&](Membership& rules) { rules.NoteSwitched(next.layout, next.share, end); });
  retiring_ = std::async(std::launch::async, [this, old = std::move(old), old_folder]() mutable {
    std::exchange(old, {}).Close(/*make_point=*/false).IgnoreError();
    LogIfError(DeleteFolder(old_folder), "the old layout's files stay until the next start");
  });
  return OkStatus();
}

Status LocalCopy::DeleteFolder(const std::string& folder) const {
  RETURN_IF_ERROR(DeleteStore(files_, folder.empty() ? root_ : root_ / folder));
  return folder.empty() ? OkStatus() : files_.RemoveTree(root_ / folder);
}

Status LocalCopy::DeleteRows() {
  if (retiring_.valid()) retiring_.get();
  RETURN_IF_ERROR(Distrust(/*all=*/true));
  CopyMarker next = record_;
  const std::string folder = std::exchange(next.folder, "");
  RETURN_IF_ERROR(Record(next));
  return DeleteFolder(folder);
}

// A log that cannot be synced shows in the background errors, and the other copy then stays.
void LocalCopy::SyncIfWanted() {
  if (!store() || !membership_->Read(&Membership::WantsSync)) return;
  Log& log = store()->data_directory()->log();
  const uint64_t end = log.last_position();
  if (log.Sync(end).ok()) membership_->Change([&](Membership& rules) { rules.NoteSynced(end); });
}

// One that has taken over has nobody to copy from, so it keeps its rows and opens them again.
Status LocalCopy::GiveUpRows() {
  return Distrust(/*all=*/membership_->Read([](const Membership& rules) {
    const ServerId primary = rules.share() ? rules.map().shares[*rules.share()].primary : 0;
    return primary != rules.self();
  }));
}

Status LocalCopy::Record(const CopyMarker& record) {
  if (record == record_) return OkStatus();
  if (record.intact_in.empty()) recorded_intact_ = false;
  RETURN_IF_ERROR(WriteCopyMarker(files_, root_, record));
  record_ = record;
  recorded_intact_ = !record.intact_in.empty();
  return OkStatus();
}

Status LocalCopy::RecordStanding() {
  CopyMarker next = record_;
  const bool intact = membership_->Read([&](const Membership& rules) {
    if (rules.intact() && rules.map().shares[*rules.share()].primary == rules.self())
      next.led_term = rules.term();
    if (rules.reign() != 0 && !rules.standing_in()) next.share = rules.share();
    return rules.intact();
  });
  if (!intact) next.intact_in.clear();
  if (intact && next.intact_in.empty()) {
    ASSIGN_OR_RETURN(next.intact_in, IntactIn(options_.store.durability));
  }
  const bool claimed = next.share != record_.share;
  RETURN_IF_ERROR(Record(next));
  if (claimed) membership_->Change(&Membership::NoteRowsRecorded);
  return OkStatus();
}

Status LocalCopy::Open(uint32_t share, bool has_rows) {
  LargeScaleKV::Options opening = options_.store;
  const auto [layout, count] = membership_->Read([](const Membership& rules) {
    return std::pair(rules.map().layout, rules.map().shares.size());
  });
  if (layout != record_.layout) return Unavailable("the cluster has just been resized");
  opening.dir = StorePath();
  opening.server_index = share;
  opening.server_count = count;
  Tuning tuning = options_.tuning;
  tuning.as_backup = true;
  tuning.on_recovery = [this](RecoveryProgress progress) {
    ++advances_;
    percent_ = static_cast<uint32_t>(100 * progress.share_done);
    if (options_.tuning.on_recovery) options_.tuning.on_recovery(progress);
  };
  recovering_ = true;
  const absl::Cleanup recovered = [this] { recovering_ = false; };
  ASSIGN_OR_RETURN(const std::shared_ptr<Engine> engine, Engine::Open(opening, tuning));
  CopyMarker next = record_;
  if (has_rows) next.share = share;
  RETURN_IF_ERROR(Record(next));
  DataDirectory& directory = *engine->data_directory();
  mirror_ = std::make_shared<LogMirror>(directory, [this] { ++advances_; });
  {
    const MutexLock lock(quick_mutex_);
    store_ = engine;
    problem_ = OkStatus();
  }
  const uint64_t end = directory.log().last_position();
  membership_->Change([&](Membership& rules) { rules.NoteOpened(share, end, has_rows); });
  return OkStatus();
}

LocalCopy::Retired LocalCopy::Retire() {
  membership_->Change(&Membership::NoteClosed);
  Retired retired{.primary = std::exchange(primary_, nullptr),
                  .mirror = std::exchange(mirror_, nullptr)};
  if (retired.primary) {
    retired.groups = frontend_.withdraw();
    retired.primary->Stop();
  }
  if (retired.mirror) retired.mirror->Stop();
  earlier_groups_.reset();
  const MutexLock lock(quick_mutex_);
  retired.store = std::exchange(store_, nullptr);
  return retired;
}

Status LocalCopy::Close(bool make_point) { return Retire().Close(make_point); }

Status LocalCopy::Distrust(bool all) {
  membership_->Change(&Membership::NoteDiscarding);
  Close(/*make_point=*/false).IgnoreError();
  CopyMarker next = record_;
  next.intact_in.clear();
  next.led_term = 0;
  if (all) next.share.reset();
  return Record(next);
}

// Holding mutex_ keeps new records out, so the log is wholly applied when the reign begins.
Status LocalCopy::Promote() {
  const bool lagging = mirror_->lagging();
  const auto may_begin = [](const Membership& rules) {
    return rules.MayBegin(LiveMembership::Now());
  };
  if (!membership_->Change([&](Membership& rules) {
        rules.NoteLagging(lagging);
        return may_begin(rules);
      }))
    return OkStatus();
  {
    recovering_ = true;
    const absl::Cleanup recovered = [this] { recovering_ = false; };
    // The next call deals with a failure.
    if (!mirror_->Drain().ok()) return OkStatus();
  }
  RETURN_IF_ERROR(RecordStanding());
  const uint64_t reign = membership_->Change([&](Membership& rules) {
    if (may_begin(rules)) rules.Begin();
    return rules.reign();
  });
  if (reign == 0) return OkStatus();
  std::exchange(mirror_, nullptr)->Stop();
  primary_ = std::make_shared<Primary>(store(), membership_, reign, dial_, next_copy_);
  RETURN_IF_ERROR(primary_->Start());
  // After another primary's term, the old layout's mail is out of date.
  const std::shared_ptr<GroupHost> earlier = std::exchange(earlier_groups_, nullptr);
  const bool is_first = membership_->Read(&Membership::term) == term_of_switch_;
  return frontend_.serve(primary_, is_first ? earlier.get() : nullptr);
}

Status LocalCopy::Stop() {
  stopping_ = true;
  const MutexLock lock(mutex_);
  if (retiring_.valid()) retiring_.get();
  if (!store()) return OkStatus();
  const bool sound = !mirror_ || !absl::IsDataLoss(mirror_->failure());
  if (!sound) return GiveUpRows();
  RETURN_IF_ERROR(Close(/*make_point=*/true));
  CopyMarker next = record_;
  if (!next.intact_in.empty()) next.intact_in = CopyMarker::kEveryBoot;
  return Record(next);
}

}  // namespace sparsekv
