#include "engine/state/save_follower.h"

#include <algorithm>

#include "accessor/row_converter.h"
#include "engine/variable/bulk_rows.h"

namespace sparsekv {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};
constexpr std::chrono::seconds kRetryInterval{5};
constexpr std::chrono::seconds kLongestMergeWait{1};
// A manifest begins with its checksum.
constexpr size_t kStampBytes = 32;

Status Stopping() { return Aborted("the store is closing"); }

}  // namespace

StatusOr<std::unique_ptr<SaveFollower>> SaveFollower::Start(StoreState& state,
                                                            SaveDirectory directory,
                                                            const LargeScaleKV::Source& source) {
  auto follower = std::make_unique<SaveFollower>(state, std::move(directory));
  SaveFollower& self = *follower;
  // A save that replaces the one being read takes its parts away.
  do {
    self.Poll(source.on_follow);
  } while (!self.outcome_.ok() && self.stamp_ != self.Stamp());
  if (self.stamp_ != "") RETURN_IF_ERROR(self.outcome_);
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
  merged_.wait_for(lock, kLongestMergeWait, [&] { return !merging_; });
}

void SaveFollower::Publish(View view, bool merging) {
  auto other = std::make_shared<const View>(std::move(view));
  const MutexLock lock(mutex_);
  view_.swap(other);
  old_views_.push_back(other);
  merging_ = merging;
  merged_.notify_all();
}

// Empty if there is no manifest.
std::string SaveFollower::Stamp() const {
  const auto file = directory_.files().Open(directory_.path() / kManifestFile);
  if (!file.ok()) return "";
  std::string stamp(kStampBytes, ' ');
  (*file)->Read(0, std::as_writable_bytes(std::span(stamp))).IgnoreError();
  return stamp;
}

void SaveFollower::Poll(const std::function<void(const Status&)>& report) {
  const std::string stamp = Stamp();
  const bool news = stamp_ != stamp;
  if (!news && (outcome_.ok() || std::chrono::steady_clock::now() < tried_ + kRetryInterval))
    return;
  stamp_ = stamp;
  const Status before = std::exchange(outcome_, CatchBadJson([&] { return CatchUp(); }));
  tried_ = std::chrono::steady_clock::now();
  // A save need not exist yet, and a failure before the follower has started goes to its caller.
  if (started_ && !stopping_ && (!stamp.empty() || !Current()->empty()))
    state_.tiers().errors().Note(BackgroundTask::kFollow, outcome_);
  if (report && !stopping_ && (news || outcome_ != before)) report(outcome_);
}

Status SaveFollower::CatchUp() {
  // One that failed has left its patches in the view.
  RETURN_IF_ERROR(Merge());
  ASSIGN_OR_RETURN(const Manifest manifest, directory_.Read());
  View next;
  for (const auto& [name, saved] : manifest.variables) {
    ASSIGN_OR_RETURN(next[name], Load(name, saved, *Current()));
  }
  Publish(next, /*merging=*/true);
  std::vector<VariablePtr> replaced = state_.catalog().All();
  state_.commit_order().WithCommitsPaused([&] {
    for (const VariablePtr& variable : replaced) {
      if (!next.contains(variable->name)) std::ignore = state_.catalog().Remove(variable->name);
    }
    for (const auto& [name, member] : next) std::ignore = state_.catalog().Put(member.variable);
  });
  // The replaced variables outlive the pulls on them, so that no pull has to free a table.
  RETURN_IF_ERROR(Merge());
  if (state_.tiers().routes().range().size() != kPartitions) return OkStatus();
  for (const auto& [name, saved] : manifest.variables)
    RETURN_IF_ERROR(InVariable(saved.CheckCount(next[name].variable->table->stats().keys), name));
  return OkStatus();
}

StatusOr<SaveFollower::Member> SaveFollower::Load(const std::string& name,
                                                  const SavedVariable& saved, const View& old) {
  PartSource source{directory_.files(),
                    [&](const std::string& file) { return directory_.Locate(file); },
                    [&](uint64_t) { return stopping_ ? Stopping() : OkStatus(); }};
  Member member{.layers = saved.layers.size(), .last_layer = saved.layers.back().id};
  const auto found = old.find(name);
  const Member* base = found == old.end() ? nullptr : &found->second;
  if (base == nullptr || base->layers > member.layers ||
      saved.layers[base->layers - 1].id != base->last_layer ||
      !KeepsRows(base->variable->accessor.spec(), saved.spec)) {
    ASSIGN_OR_RETURN(member.variable,
                     BuildFromParts(state_.tiers(), source, LoadPlan::Whole(name, saved)));
    return member;
  }

  member.variable = std::make_shared<Variable>(name, saved.spec, saved.stored_seed);
  member.variable->table = base->variable->table;
  member.variable->SetCounters(saved.counters);
  if (base->layers == member.layers) return member;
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
  member.patch = {erased, changed->table};
  return member;
}

Status SaveFollower::Merge() {
  while (!std::ranges::all_of(old_views_, [](const auto& view) { return view.expired(); }))
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  old_views_.clear();

  View view = *Current();
  for (auto& [name, member] : view) {
    const std::optional<Patch> patch = std::exchange(member.patch, std::nullopt);
    if (!patch) continue;
    Table& table = *member.variable->table;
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
