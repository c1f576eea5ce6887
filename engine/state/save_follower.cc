#include "engine/state/save_follower.h"

#include <algorithm>

#include "accessor/row_converter.h"
#include "engine/variable/bulk_rows.h"

namespace sparsekv {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};
constexpr std::chrono::seconds kRetryInterval{5};
constexpr std::chrono::seconds kLongestMergeWait{1};
// A manifest begins with its checksum, so this many bytes identify it.
constexpr size_t kFingerprintBytes = 32;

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
  } while (!self.outcome_.ok() && self.fingerprint_ != self.Fingerprint());
  if (self.fingerprint_ != "") RETURN_IF_ERROR(self.outcome_);
  self.started_ = true;
  self.poller_ = std::make_unique<Periodic>(
      kPollInterval, [&self, report = source.on_follow] { self.Poll(report); });
  return follower;
}

SaveFollower::~SaveFollower() {
  stopping_ = true;
  poller_.reset();
}

std::shared_ptr<const SaveFollower::View> SaveFollower::Current() const {
  const MutexLock lock(mutex_);
  return view_;
}

Status SaveFollower::Read(std::span<const ReadOp> ops) const {
  const std::shared_ptr<const View> view = Current();
  RequestSize size;
  for (const ReadOp& op : ops) {
    const auto found = view->find(op.variable);
    if (found == view->end()) return NoSuchVariable(op.variable, *view);
    const auto& patch = found->second.patch;
    RETURN_IF_ERROR(ReadRows(*found->second.variable, op, size, patch ? &*patch : nullptr));
  }
  return OkStatus();
}

void SaveFollower::AwaitMerge() const {
  MutexLock lock(mutex_);
  merged_.wait_for(lock, kLongestMergeWait,
                   [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !merging_; });
}

void SaveFollower::Publish(View view, bool merging) {
  auto other = std::make_shared<const View>(std::move(view));
  const MutexLock lock(mutex_);
  view_.swap(other);
  old_views_.push_back(other);
  merging_ = merging;
  merged_.notify_all();
}

// The first bytes of the manifest, or an empty string if there is none.
std::string SaveFollower::Fingerprint() const {
  const auto file = directory_.files().Open(directory_.path() / kManifestFile);
  if (!file.ok()) return "";
  std::string fingerprint(kFingerprintBytes, ' ');
  (*file)->Read(0, std::as_writable_bytes(std::span(fingerprint))).IgnoreError();
  return fingerprint;
}

void SaveFollower::Poll(const std::function<void(const Status&)>& report) {
  const std::string fingerprint = Fingerprint();
  const bool changed = fingerprint_ != fingerprint;
  if (!changed && (outcome_.ok() || std::chrono::steady_clock::now() < tried_ + kRetryInterval))
    return;
  fingerprint_ = fingerprint;
  const Status before = std::exchange(outcome_, CatchBadJson([&] { return CatchUp(); }));
  tried_ = std::chrono::steady_clock::now();
  // Two failures are not background errors: a save that does not exist yet, and a failure during
  // Start, which returns it.
  if (started_ && !stopping_ && (!fingerprint.empty() || !Current()->empty()))
    state_.tiers().errors().Note(BackgroundTask::kFollow, outcome_);
  if (report && !stopping_ && (changed || outcome_ != before)) report(outcome_);
}

Status SaveFollower::CatchUp() {
  // An earlier call that failed may have left patches unmerged.
  RETURN_IF_ERROR(Merge());
  ASSIGN_OR_RETURN(const Manifest manifest, directory_.Read());
  View next;
  for (const auto& [name, saved] : manifest.variables) {
    ASSIGN_OR_RETURN(next[name], Load(name, saved, *Current()));
  }
  Publish(next, /*merging=*/true);
  std::vector<VariablePtr> replaced = state_.catalog().All();
  state_.commit_order().WithCommitsPaused([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
    for (const VariablePtr& variable : replaced) {
      if (!next.contains(variable->name)) std::ignore = state_.catalog().Remove(variable->name);
    }
    for (const auto& [name, followed] : next) std::ignore = state_.catalog().Put(followed.variable);
  });
  // Merge waits for the reads of older views. `replaced` keeps the old variables alive until then,
  // so that this thread frees their tables, and no pull has to.
  RETURN_IF_ERROR(Merge());
  if (state_.tiers().routes().range().size() != kPartitions) return OkStatus();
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
  const auto found = old.find(name);
  const FollowedVariable* base = found == old.end() ? nullptr : &found->second;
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

Status SaveFollower::Merge() {
  // A read of an older view lacks the patches, and would see a table that is half merged.
  while (!std::ranges::all_of(old_views_, [](const auto& view) { return view.expired(); }))
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  old_views_.clear();

  View view = *Current();
  for (auto& [name, followed] : view) {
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
