#include "engine/state/open_changes.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "base/hash.h"
#include "base/interrupt.h"

namespace sparsekv {
namespace {

// A change may have to wait for another client's load of a very large save.
constexpr std::chrono::hours kLongestClaimWait{6};

bool Overlap(const Scope& a, const Scope& b) {
  return !a || !b ||
         std::ranges::any_of(*a, [&](const std::string& name) { return b->contains(name); });
}

}  // namespace

struct OpenChanges::Entry {
  uint64_t id = 0;
  Scope scope;
  bool is_turn = false;  // It stands for the turn to cut, and has no variables.

  // OpenChanges::mutex_ guards these three.
  bool promised = false;
  bool abandoned = false;  // It is promised, and its Change object is gone.
  bool finishing = false;

  // The rest belongs to the Change until it is promised, and then to whoever sets `finishing`.
  LogRecord record;
  std::shared_ptr<void> record_owner;
  std::optional<StagedChange> staged;  // Empty after a restart.
  std::unique_ptr<ReplayParts> replay_parts;
  // Set once the folder must outlast a crash. Only End removes it then.
  std::string kept_folder;
  bool may_have_parts = true;
  bool logged = false;
  std::vector<VariablePtr> replaced;  // Freed with the entry, when no call waits for it any more.
  std::unique_ptr<Barriers::Barrier> doubt;
  Activity activity;

  void KeepFolder() {
    if (!replay_parts || replay_parts->files() == 0) return;
    kept_folder = replay_parts->name();
    replay_parts->Release();
  }
  bool OnlyDrops() const {
    return std::ranges::none_of(staged.value_or(StagedChange()).replacements,
                                [](const auto& each) { return each.variable != nullptr; });
  }
};

OpenChanges::OpenChanges(StoreState& state, DataDirectory* directory)
    : state_(state), directory_(directory) {
  if (directory_ == nullptr) return;
  for (PreparedChange& found : directory_->TakePreparedChanges()) {
    const auto prepared = std::make_shared<PreparedChange>(std::move(found));
    entries_.push_back(std::make_shared<Entry>(Entry{
        .id = prepared->id,
        .promised = true,
        .abandoned = true,
        .record = prepared->Decode().value_or(LogRecord()),
        .record_owner = prepared,
        .kept_folder = prepared->folder,
        .doubt = std::make_unique<Barriers::Barrier>(state_.barriers(), Barriers::Kind::kDoubt,
                                                     std::nullopt),
        .activity = {fmt::format("the change {}", Hex(prepared->id)),
                     "a client before the restart"},
    }));
  }
}

OpenChanges::~OpenChanges() = default;

Status OpenChanges::Wait(MutexLock& lock, KeepWaiting keep_waiting,
                         absl::FunctionRef<StatusOr<bool>()> ready) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const auto deadline = std::chrono::steady_clock::now() + kLongestClaimWait;
  while (std::chrono::steady_clock::now() < deadline) {
    ASSIGN_OR_RETURN(const bool is_ready, ready());
    if (is_ready) return OkStatus();
    changed_.wait_for(lock, kInterruptInterval);
    // The callback may run the caller's code, so release the lock. Clang cannot follow that.
    lock.unlock();
    const Status status = keep_waiting();
    lock.lock();
    RETURN_IF_ERROR(status);
  }
  return Aborted("waited {} hours for another change of the variables", kLongestClaimWait.count());
}

StatusOr<std::unique_ptr<OpenChanges::Change>> OpenChanges::Claim(std::shared_ptr<Entry> entry,
                                                                  KeepWaiting keep_waiting) {
  const auto is_free = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) -> StatusOr<bool> {
    for (const auto& other : entries_) {
      if (other->is_turn != entry->is_turn || !Overlap(other->scope, entry->scope)) continue;
      if (!other->abandoned) return false;
      return Stale("an earlier change of the variables is waiting for server 0's decision");
    }
    return true;
  };
  MutexLock lock(mutex_);
  RETURN_IF_ERROR(Wait(lock, keep_waiting, is_free));
  entries_.push_back(entry);
  return std::make_unique<Change>(*this, std::move(entry));
}

StatusOr<std::unique_ptr<OpenChanges::Change>> OpenChanges::Begin(uint64_t id, Scope scope,
                                                                  KeepWaiting keep_waiting) {
  return Claim(std::make_shared<Entry>(Entry{id, std::move(scope)}), keep_waiting);
}

StatusOr<std::unique_ptr<OpenChanges::Change>> OpenChanges::TakeTurnToCut(
    KeepWaiting keep_waiting) {
  return Claim(std::make_shared<Entry>(Entry{.is_turn = true}), keep_waiting);
}

Status OpenChanges::UsingReserve(absl::FunctionRef<Status()> work) {
  return directory_ != nullptr ? directory_->EvenOnFullDisk(work) : work();
}

StatusOr<Receipt> OpenChanges::Commit(Entry& entry, bool deciding, bool sync) {
  if (!entry.logged) {
    if (!entry.staged) return InvalidArgument("the change was not prepared");
    const StagedChange& staged = *entry.staged;
    const auto install = [&]() -> Status {
      ASSIGN_OR_RETURN(entry.replaced, state_.Install(entry.record, staged, deciding));
      return OkStatus();
    };
    // Keep the parts even after an error: the log record may have reached the disk all the same,
    // and then replay needs them.
    entry.KeepFolder();
    // Dropping a variable is how a user frees a full disk, and nothing may stand in the way of a
    // change that is decided.
    RETURN_IF_ERROR(!deciding || entry.OnlyDrops() ? UsingReserve(install) : install());
    entry.logged = true;
  }
  return state_.commit_order().Acknowledge(sync);
}

void OpenChanges::End(const std::shared_ptr<Entry>& entry) {
  entry->doubt.reset();
  {
    const MutexLock lock(mutex_);
    entries_.remove(entry);
    changed_.notify_all();
  }
  // Free the tables first, so that the recovery point can drop their files.
  const bool wants_point = entry->logged && entry->staged && entry->staged->wants_recovery_point;
  entry->replaced.clear();
  entry->staged.reset();
  entry->replay_parts.reset();
  if (directory_ == nullptr) return;
  if (!entry->kept_folder.empty())
    directory_->RemoveReplayParts(std::exchange(entry->kept_folder, ""), entry->may_have_parts);
  if (wants_point) directory_->RequestRecoveryPoint();
}

StatusOr<Receipt> OpenChanges::Finish(uint64_t id, bool commit, const RowProgress& progress) {
  std::shared_ptr<Entry> entry;
  const auto is_free = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) -> StatusOr<bool> {
    const auto found = std::ranges::find_if(
        entries_, [&](const auto& each) { return each->id == id && each->promised; });
    entry = found == entries_.end() ? nullptr : *found;
    return !entry || !std::exchange(entry->finishing, true);
  };
  {
    MutexLock lock(mutex_);
    RETURN_IF_ERROR(Wait(lock, [&] { return progress(0); }, is_free));
  }
  Receipt receipt = state_.commit_order().ledger().Latest();
  if (!entry) return receipt;
  const absl::Cleanup let_others_try = [&] {
    const MutexLock lock(mutex_);
    entry->finishing = false;
    changed_.notify_all();
  };
  commit |= entry->logged;
  if (commit && !entry->staged) {
    ASSIGN_OR_RETURN(entry->staged, state_.StageAgain(entry->record, directory_->files(),
                                                      directory_->root(), progress));
  }
  if (commit) {
    ASSIGN_OR_RETURN(receipt, Commit(*entry, /*deciding=*/false, /*sync=*/true));
  }
  End(entry);
  entry->activity.LogOutcome(commit ? OkStatus() : Aborted("server 0 gave it up"));
  return receipt;
}

OpenChanges::Report OpenChanges::Describe() const {
  // A change stays open until after it is in the cluster's record. With the lock held here, a
  // change that was decided is therefore in at least one of the two.
  const MutexLock lock(mutex_);
  Report report{state_.cluster()};
  for (const auto& entry : entries_) {
    if (entry->id == 0) continue;
    report.open.push_back(entry->id);
    if (entry->promised) report.promised.push_back(entry->id);
  }
  return report;
}

OpenChanges::Change::~Change() {
  {
    const MutexLock lock(owner_.mutex_);
    entry_->abandoned = entry_->promised;
    owner_.changed_.notify_all();
    if (entry_->promised) return;
  }
  owner_.End(entry_);
}

ReplayParts* OpenChanges::Change::replay_parts() {
  if (!entry_->replay_parts && owner_.directory_ != nullptr)
    entry_->replay_parts = owner_.directory_->NewReplayParts();
  return entry_->replay_parts.get();
}

Status OpenChanges::Change::Stage(LogRecord record, std::shared_ptr<void> owner,
                                  const PartSource* parts, const RowProgress& progress) {
  entry_->record = std::move(record);
  entry_->record_owner = std::move(owner);
  entry_->may_have_parts = parts != nullptr;
  const auto source = [parts](const std::string& /*folder*/) {
    if (parts == nullptr) throw std::invalid_argument("a load's edit has no save");
    return *parts;
  };
  StoreState& state = owner_.state_;
  ASSIGN_OR_RETURN(entry_->staged,
                   StageChange(state.tiers(), state.catalog(), entry_->record.catalog_change,
                               {entry_->record.ops, source, progress}));
  // A drop must not wait for a recovery point that a full disk has no room for.
  if (owner_.directory_ == nullptr || entry_->OnlyDrops()) return OkStatus();
  return owner_.directory_->WaitForLogRoom();
}

// NOLINTNEXTLINE(bugprone-unchecked-optional-access): Stage has set it.
const StagedChange& OpenChanges::Change::staged() const { return *entry_->staged; }

Status OpenChanges::Change::MakeDurable(bool to_promise) {
  const auto write = [&]() -> Status {
    if (to_promise && replay_parts() != nullptr)
      RETURN_IF_ERROR(WritePreparedChange(entry_->record, *entry_->replay_parts));
    return entry_->replay_parts ? entry_->replay_parts->Finish() : OkStatus();
  };
  if (!entry_->OnlyDrops()) return write();
  return owner_.UsingReserve([&] {
    entry_->replay_parts.reset();
    return write();
  });
}

void OpenChanges::Change::Overtake(Sequences partial_writes) {
  if (entry_->staged) entry_->staged->partial_writes = std::move(partial_writes);
}

void OpenChanges::Change::EnterDoubt() {
  entry_->doubt = std::make_unique<Barriers::Barrier>(owner_.state_.barriers(),
                                                      Barriers::Kind::kDoubt, entry_->scope);
}

StatusOr<Receipt> OpenChanges::Change::Decide(bool sync) {
  StatusOr<Receipt> receipt = owner_.Commit(*entry_, /*deciding=*/true, sync);
  if (!receipt.ok() && entry_->logged && entry_->doubt) {
    Promise({});
  } else {
    owner_.End(entry_);
  }
  return receipt;
}

void OpenChanges::Change::Promise(Activity activity) {
  entry_->KeepFolder();
  entry_->activity = std::move(activity);
  const MutexLock lock(owner_.mutex_);
  entry_->promised = true;
}

}  // namespace sparsekv
