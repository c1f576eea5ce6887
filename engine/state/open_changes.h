// The changes of the catalog that are under way on one server. Every create, drop, configure and
// load goes through here. docs/architecture.md shows how a cluster decides them.
#pragma once

#include "engine/state/activity.h"
#include "engine/state/data_directory.h"

namespace sparsekv {

// Thread-safe. The state and the directory must outlive it, and it must outlive its Change objects.
class OpenChanges {
  struct Entry;

 public:
  // Called now and then during a wait. Returning an error ends the wait.
  using KeepWaiting = absl::FunctionRef<Status()>;

  // One change, and its claim on the variables. Not thread-safe. Call Stage, and then either Decide
  // or Promise. The destructor undoes a change that got neither.
  class Change {
   public:
    Change(OpenChanges& owner, std::shared_ptr<Entry> entry)
        : owner_(owner), entry_(std::move(entry)) {}
    Change(const Change&) = delete;
    Change& operator=(const Change&) = delete;
    ~Change();

    // Where a load copies the parts that it reads. Null if no restart will need them.
    ReplayParts* replay_parts();
    // Builds the new variables. `record` has the result of EncodeChange, and any first rows. What
    // it points to must last as long as the change: `owner` is kept for that.
    Status Stage(LogRecord record, std::shared_ptr<void> owner, const PartSource* parts,
                 const RowProgress& progress);
    const StagedChange& staged() const;
    // Syncs what a replay of the change needs. With `to_promise`, also the change itself.
    Status MakeDurable(bool to_promise);

    // Names the writes that were half done at the cut. See RetryLedger::Overtake.
    void Overtake(Sequences partial_writes);
    // Makes calls on the variables wait for the decision.
    void EnterDoubt();
    // Commits the change here, as server 0 or a store by itself does. If this fails after the
    // change was logged, then a change that is in doubt stays open until Finish can sync the log.
    StatusOr<Receipt> Decide(bool sync);
    // Leaves the change to Finish, which logs the activity's outcome.
    void Promise(Activity activity);

   private:
    OpenChanges& owner_;
    const std::shared_ptr<Entry> entry_;
  };

  // What a server says about its changes. All fields are from one instant.
  struct Report {
    ClusterRecord cluster;
    std::vector<uint64_t> open;      // The ids of the changes that have begun and not ended.
    std::vector<uint64_t> promised;  // Those among them that only Finish can end.
  };

  // Takes up the changes that the directory has prepared. `directory` may be null.
  OpenChanges(StoreState& state, DataDirectory* directory);
  ~OpenChanges();

  // Waits until no other change has any of these variables.
  StatusOr<std::unique_ptr<Change>> Begin(uint64_t id, Scope scope, KeepWaiting keep_waiting);
  // Waits until no other cut is being made. The turn lasts until the result is destroyed.
  StatusOr<std::unique_ptr<Change>> TakeTurnToCut(KeepWaiting keep_waiting);
  // Commits or undoes a promised change. Does nothing if there is no such change.
  StatusOr<Receipt> Finish(uint64_t id, bool commit, const RowProgress& progress);

  Report Describe() const;

 private:
  Status Wait(MutexLock& lock, KeepWaiting keep_waiting, absl::FunctionRef<StatusOr<bool>()> ready)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  StatusOr<std::unique_ptr<Change>> Claim(std::shared_ptr<Entry> entry, KeepWaiting keep_waiting);
  StatusOr<Receipt> Commit(Entry& entry, bool deciding, bool sync);
  Status UsingReserve(absl::FunctionRef<Status()> work);
  void End(const std::shared_ptr<Entry>& entry);

  StoreState& state_;
  DataDirectory* const directory_;
  mutable Mutex mutex_;
  std::condition_variable changed_;
  std::list<std::shared_ptr<Entry>> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
