#include "engine/state/save_follower.h"

#include <algorithm>

#include "accessor/row_converter.h"
#include "base/s3/s3_client.h"
#include "engine/variable/bulk_rows.h"

namespace sparsekv {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};
// S3 charges for each request.
constexpr std::chrono::milliseconds kPollIntervalInS3{1000};
// The previous save stays on offer until no client has asked for it for this long.
constexpr std::chrono::milliseconds kWantedWithin{500};
constexpr std::chrono::seconds kRetryInterval{5};
constexpr std::chrono::seconds kLongestMergeWait{1};

Status Stopping() { return Aborted("the store is closing"); }

}  // namespace

StatusOr<std::unique_ptr<SaveFollower>> SaveFollower::Start(StoreState& state,
                                                            SaveDirectory directory,
                                                            const LargeScaleKV::Source& source) {
  auto follower = std::make_unique<SaveFollower>(state, std::move(directory));
  SaveFollower& self = *follower;
  // A new save deletes the parts of the one being read. So retry a failure if the manifest changed.
  do {
    self.Poll(source.on_follow);
  } while (!self.outcome_.ok() && self.fingerprint_ != self.directory_.Fingerprint());
  if (self.fingerprint_ != "") RETURN_IF_ERROR(self.outcome_);
  self.started_ = true;
  self.poller_ = std::make_unique<Periodic>(
      self.poll_interval(), [&self, report = source.on_follow] { self.Poll(report); });
  return follower;
}

SaveFollower::~SaveFollower() {
  stopping_ = true;
  if (directory_.s3() != nullptr) directory_.s3()->Cancel();
  poller_.reset();
}

std::chrono::milliseconds SaveFollower::poll_interval() const {
  return directory_.s3() != nullptr ? kPollIntervalInS3 : kPollInterval;
}

bool SaveFollower::is_one_of_several() const {
  return state_.tiers().routes().range().size() != kPartitions;
}

std::shared_ptr<const SaveFollower::View> SaveFollower::Choose(uint64_t wanted) const {
  const MutexLock lock(mutex_);
  if (!previous_ || previous_->save != wanted) return view_;
  previous_wanted_at_ = std::max(previous_wanted_at_, Clock::now());
  return previous_;
}

Status SaveFollower::ReadFrom(const View& view, std::span<const ReadOp> ops) {
  RequestSize size;
  for (const ReadOp& op : ops) {
    const auto found = view.variables.find(op.variable);
    if (found == view.variables.end()) return NoSuchVariable(op.variable, view.variables);
    const auto& patch = found->second.patch;
    RETURN_IF_ERROR(ReadRows(*found->second.variable, op, size, patch ? &*patch : nullptr));
  }
  return OkStatus();
}

StatusOr<uint64_t> SaveFollower::Read(std::span<const ReadOp> ops, uint64_t wanted) const {
  const std::shared_ptr<const View> view = Choose(wanted);
  const Status read = ReadFrom(*view, ops);
  if (read.ok()) return view->save;
  // The read may be of a variable that only the latest save has.
  if (wanted != 0 && view->save != offer().latest) return Read(ops, 0);
  return read;
}

ShownSave SaveFollower::Shown(uint64_t wanted, bool with_attachment) const {
  const std::shared_ptr<const View> view = Choose(wanted);
  ShownSave shown{view->save};
  if (with_attachment && view->attachment) shown.attachment = *view->attachment;
  return shown;
}

SavesOnOffer SaveFollower::offer() const {
  const MutexLock lock(mutex_);
  return {view_->save, previous_ ? previous_->save : 0};
}

SaveFollower::Ages SaveFollower::ages() const {
  const MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  Ages ages{now - behind_since_.value_or(now)};
  if (view_->save != 0) ages.since_switch = now - switched_at_;
  return ages;
}

void SaveFollower::AwaitMerge() const {
  MutexLock lock(mutex_);
  // No merge begins while the previous save is on offer, and a client that waited would not ask for
  // it.
  merged_.wait_for(lock, kLongestMergeWait,
                   [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !merging_ || previous_; });
}

void SaveFollower::Publish(View view, bool merging) {
  auto other = std::make_shared<const View>(std::move(view));
  const MutexLock lock(mutex_);
  view_.swap(other);
  old_views_.push_back(other);
  if (view_->save != other->save) {
    switched_at_ = Clock::now();
    // Even if no client asks meanwhile, the others get time to notice the save, and to load it at
    // half of this follower's speed.
    previous_wanted_at_ = switched_at_ + poll_interval() + (switched_at_ - tried_);
    if (is_one_of_several() && other->save != 0) previous_ = other;
  }
  if (merging) behind_since_.reset();
  merging_ = merging;
  merged_.notify_all();
}

void SaveFollower::Poll(const std::function<void(const Status&)>& report) {
  const std::string fingerprint = directory_.Fingerprint();
  const bool changed = fingerprint_ != fingerprint;
  if (!changed && (outcome_.ok() || Clock::now() < tried_ + kRetryInterval)) return;
  fingerprint_ = fingerprint;
  tried_ = Clock::now();
  {
    const MutexLock lock(mutex_);
    if (!behind_since_) behind_since_ = Clock::now();
  }
  const Status before = std::exchange(outcome_, CatchBadJson([&] { return CatchUp(); }));
  tried_ = Clock::now();
  // Two failures are not background errors: a save that does not exist yet, and a failure during
  // Start, which returns it.
  if (started_ && !stopping_ && (!fingerprint.empty() || Current()->save != 0))
    state_.tiers().errors().Note(BackgroundTask::kFollow, outcome_);
  if (report && !stopping_ && (changed || outcome_ != before)) report(outcome_);
}

Status SaveFollower::CatchUp() {
  // An earlier call that failed may have left patches unmerged.
  RETURN_IF_ERROR(Merge());
  ASSIGN_OR_RETURN(const Manifest manifest, directory_.Read());
  View view{.save = manifest.Id()};
  if (manifest.attachment && state_.tiers().routes().range().begin == 0) {
    ASSIGN_OR_RETURN(std::string attachment, directory_.ReadFile(*manifest.attachment));
    view.attachment = std::make_shared<const std::string>(std::move(attachment));
  }
  auto& next = view.variables;
  for (const auto& [name, saved] : manifest.variables) {
    ASSIGN_OR_RETURN(next[name], Load(name, saved, *Current()));
  }
  Publish(view, /*merging=*/true);
  std::vector<VariablePtr> replaced = state_.catalog().All();
  state_.commit_order().WithCommitsPaused([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
    for (const VariablePtr& variable : replaced) {
      if (!next.contains(variable->name)) std::ignore = state_.catalog().Remove(variable->name);
    }
    for (const auto& [name, followed] : next) std::ignore = state_.catalog().Put(followed.variable);
  });
  OfferPreviousWhileWanted();
  // Merge waits for the reads of older views. `replaced` keeps the old variables alive until then,
  // so that this thread frees their tables, and no pull has to.
  RETURN_IF_ERROR(Merge());
  if (is_one_of_several()) return OkStatus();
  for (const auto& [name, saved] : manifest.variables)
    RETURN_IF_ERROR(InVariable(saved.CheckCount(next[name].variable->table->stats().keys), name));
  return OkStatus();
}

// If the save only adds layers to what `old` shows, loads them as a patch. Otherwise loads the
// whole variable again.
StatusOr<SaveFollower::FollowedVariable> SaveFollower::Load(const std::string& name,
                                                            const SavedVariable& saved,
                                                            const View& old) {
  PartSource source{directory_.files(),
                    [&](const std::string& file) { return directory_.Locate(file); },
                    [&](uint64_t) { return stopping_ ? Stopping() : OkStatus(); }};
  FollowedVariable followed{.layers = saved.layers.size(), .last_layer = saved.layers.back().id};
  const auto found = old.variables.find(name);
  const FollowedVariable* base = found == old.variables.end() ? nullptr : &found->second;
  if (base == nullptr || base->layers > followed.layers ||
      saved.layers[base->layers - 1].id != base->last_layer ||
      !KeepsRows(base->variable->accessor.spec(), saved.spec)) {
    ASSIGN_OR_RETURN(followed.variable,
                     BuildFromParts(state_.tiers(), source, LoadPlan::Whole(name, saved)));
    return followed;
  }

  followed.variable = std::make_shared<Variable>(name, saved.spec, saved.stored_seed);
  followed.variable->table = base->variable->table;
  followed.variable->SetCounters(saved.counters);
  if (base->layers == followed.layers) return followed;
  SavedVariable increments{saved.spec, saved.stored_seed, saved.counters};
  increments.rows_exact = false;
  increments.layers.assign(saved.layers.begin() + static_cast<ptrdiff_t>(base->layers),
                           saved.layers.end());
  for (const Part& part : increments.layers[0].parts)
    increments.rows += part.erased() ? 0 : part.rows;
  const std::shared_ptr<Table> erased = state_.tiers().NewTable({});
  source.erasures = erased.get();
  ASSIGN_OR_RETURN(const VariablePtr changed,
                   BuildFromParts(state_.tiers(), source, LoadPlan::Whole(name, increments)));
  followed.patch = {erased, changed->table};
  return followed;
}

// A newer save ends the offer too. The slowest follower may skip to that one, and all would
// otherwise have only the previous in common for good.
void SaveFollower::OfferPreviousWhileWanted() {
  const auto is_wanted = [this] {
    const MutexLock lock(mutex_);
    return previous_ && Clock::now() < previous_wanted_at_ + kWantedWithin;
  };
  for (Clock::time_point look_at = Clock::now() + poll_interval(); !stopping_ && is_wanted();) {
    std::this_thread::sleep_for(kPollInterval);
    if (Clock::now() < look_at) continue;
    if (directory_.Fingerprint() != fingerprint_ && directory_.Read().ok()) break;
    look_at = Clock::now() + poll_interval();
  }
  // Freeing its tables takes time, so that happens after the lock is released.
  std::shared_ptr<const View> withdrawn;
  const MutexLock lock(mutex_);
  withdrawn.swap(previous_);
}

Status SaveFollower::Merge() {
  // A read of an older view lacks the patches, and would see a table that is half merged.
  while (!std::ranges::all_of(old_views_, [](const auto& view) { return view.expired(); }))
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  old_views_.clear();

  View view = *Current();
  for (auto& [name, followed] : view.variables) {
    const std::optional<Patch> patch = std::exchange(followed.patch, std::nullopt);
    if (!patch) continue;
    Table& table = *followed.variable->table;
    for (Table* from : {patch->erased.get(), patch->changed.get()}) {
      for (ScanCursor cursor; !cursor.done;) {
        if (stopping_) return Stopping();
        ASSIGN_OR_RETURN(const Records rows, NextRows(*from, cursor));
        const auto copy = [&](size_t i, std::byte* payload) {
          std::memcpy(payload, rows[i].payload(), rows.record_bytes() - sizeof(Row));
          return rows[i].row_kind();
        };
        RETURN_IF_ERROR(from == patch->erased.get() ? EraseRows(table, KeysOf(rows))
                                                    : PutRows(table, KeysOf(rows), copy));
      }
    }
  }
  Publish(std::move(view), /*merging=*/false);
  return OkStatus();
}

}  // namespace sparsekv
