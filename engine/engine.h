// The implementation of LargeScaleKV, with the extra calls that a server and the tests need.
#pragma once

#include "base/call_gate.h"
#include "base/mutex.h"
#include "engine/job/coordinator.h"
#include "engine/job/job_bodies.h"
#include "engine/open_source.h"
#include "engine/request/write_copy.h"
#include "engine/state/recovery_progress.h"

namespace sparsekv {

class GroupHost;
class Prefetcher;

// Settings for servers, tests and benchmarks. They affect speed and memory, never a result.
struct Tuning {
  Files files = Files();
  // For each of the next three, 0 leaves the choice to the store.
  uint32_t shards = 0;
  size_t max_resident_rows = 0;
  uint64_t log_bytes_per_point = 0;
  bool direct_reads = false;
  // How many stores share this machine's memory. The default budget is divided among them.
  uint32_t stores_on_machine = 1;
  RecoveryCallback on_recovery = nullptr;
  // Of the store's calls, use only Stats and Close until BecomePrimary.
  bool as_backup = false;
  std::shared_ptr<SharedBudget> shared_budget = nullptr;  // See TierOptions.
};

class Engine final : public LargeScaleKV, private Participants {
 public:
  // Fills in the default budget, and refuses options with which no store could open.
  static StatusOr<Options> Complete(Options options, const Tuning& tuning);
  static StatusOr<std::unique_ptr<Engine>> Open(Options options, const Tuning& tuning);
  Engine(Options options, Files files, Storage storage);
  ~Engine() override;

  using Store::Stats;
  Status Create(std::string_view name, const VariableSpec& spec,
                const WriteOp* first_rows) override;
  Status Drop(std::string_view name) override { return DropFrom({}, name).status(); }
  Status Write(std::span<const WriteOp> ops) override { return WriteOnce({}, ops); }
  Status WriteOnce(WriteId id, std::span<const WriteOp> ops) override;
  Status Configure(std::string_view name, const SpecChanges& changes) override;
  StatusOr<uint64_t> Shrink(std::string_view name, const ShrinkOptions& options) override {
    return coordinator_.Shrink(name, options);
  }
  StatusOr<StoreStats> Stats(std::optional<std::string_view> name) override {
    return Describe(name, /*exact=*/true);
  }
  // Like Stats. A store that follows a save has exact counts only once it has merged the latest
  // save. With `exact`, this waits briefly for that merge.
  StatusOr<StoreStats> Describe(std::optional<std::string_view> name, bool exact);
  Status Read(std::span<const ReadOp> ops) override;
  StatusOr<ShownSave> Shown(bool with_attachment) override { return Shown(0, with_attachment); }
  Status Prefetch(std::string_view name, std::span<const Key> keys) override;
  StatusOr<ScanBatch> Scan(std::string_view name, std::span<const std::string> columns,
                           ScanCursor& cursor) override;
  StatusOr<PendingSave> StartSave(std::optional<std::string_view> name,
                                  const std::string& directory,
                                  const SaveOptions& options) override;
  StatusOr<std::optional<std::string>> LoadSave(std::optional<std::string_view> name,
                                                const std::string& directory,
                                                const LoadOptions& options) override;
  Status DeleteSave(const std::string& directory) override {
    return coordinator_.DeleteSave(directory);
  }
  Status Close() override { return Close(/*make_point=*/true); }
  StatusOr<std::shared_ptr<const KnownSchema>> FindSchema(std::string_view name,
                                                          Lookup lookup) override;

  // Create, Drop and Write for callers that retry: each is applied once, however often `origin`
  // sends it, and on this server alone. The ops' arrays must not change during the call. If they
  // might, pass CopyOf(ops).
  StatusOr<Receipt> CreateFrom(const Origin& origin, std::string_view name,
                               const VariableSpec& spec, const WriteOp* first_rows);
  StatusOr<Receipt> DropFrom(const Origin& origin, std::string_view name);
  StatusOr<Receipt> WriteFrom(const Origin& origin, std::span<const WriteOp> ops);
  WriteCopy CopyOf(std::span<const WriteOp> ops) const;

  // These are SaveFollower's. Any other store reads as usual, and has no save on offer.
  StatusOr<uint64_t> ReadSave(std::span<const ReadOp> ops, uint64_t wanted);
  StatusOr<ShownSave> Shown(uint64_t wanted, bool with_attachment);
  SavesOnOffer saves_on_offer();
  std::optional<SaveFollower::Ages> follower_ages();

  // For a store that was opened as a backup. `backups` must outlive Close.
  Status BecomePrimary(Backups& backups);
  // Null if there is none. It lasts until Close.
  DataDirectory* data_directory() const { return directory_; }
  // Without a last recovery point, the end of the log can still be cut off.
  Status Close(bool make_point);

  // Fails if the store has lost the write that `receipt` acknowledged.
  Status CheckReceipt(Receipt receipt);
  // The receipt of the latest change that the backups have too.
  StatusOr<Receipt> LatestReceipt();
  // Waits until all changes so far are as safe as an acknowledged write.
  Status AwaitDurable();
  StatusOr<Standing> DescribeStanding(const Evidence& evidence);

  // Returns Stale if the store has been reopened since it had this run. Run 0 always passes.
  Status CheckRun(uint64_t run);
  // Waits while the variable is in doubt, or without a name, while any is. Then returns Stale if it
  // has changed since the catalog had this stamp, or the cluster has a new epoch.
  Status CheckUnchanged(std::optional<std::string_view> name, uint64_t catalog_stamp);

  // Returns a runner for the jobs that clients start. Close waits for the jobs that are running.
  std::unique_ptr<Jobs> NewJobs(JobRules rules);
  Status MakeRecoveryPoint();
  std::optional<std::chrono::duration<double>> AgeOfLastSave();

  // The state of groups of trainers that must survive a restart. See RetryLedger.
  Status RecordGroup(const std::string& name, const std::string& json);
  StatusOr<RetryLedger::Groups> Groups();
  // Fails with Aborted if that write is torn.
  StatusOr<uint64_t> LastSequence(uint64_t writer);
  // Returns the object in which this store's groups meet. It lives as long as the store, so that a
  // message outlasts its sender. GroupHost belongs to a higher layer, so the first caller builds it
  // with `make`.
  StatusOr<std::shared_ptr<GroupHost>> SharedGroupHost(
      absl::FunctionRef<StatusOr<std::shared_ptr<GroupHost>>()> make);

  const Options& options() const { return options_; }

 private:
  // Participants: the engine is the only server of its own coordinator.
  size_t count() const override { return 1; }
  std::string name(size_t /*server*/) const override { return "the store"; }
  std::chrono::milliseconds timeout() const override { return {}; }
  std::chrono::milliseconds lease() const override { return kLongestLease; }
  StatusOr<std::vector<Standing>> Greet(std::span<const Evidence> /*evidence*/) override {
    return std::vector{Standing{.exempt = true}};
  }
  StatusOr<std::vector<PhaseReply>> RunPhase(const View& view,
                                             std::vector<PhaseRequest> requests) override;

  // Makes a change of one variable, on this server alone. `plan` runs once no other change has the
  // variable, and gives the edits, which may be none.
  StatusOr<Receipt> ChangeAlone(const Origin& origin, std::string_view name,
                                std::span<const WriteOp> first_rows,
                                absl::FunctionRef<Status(Json& edits)> plan);
  // Runs `change` once the log has room, and waits until it is as durable as the options promise.
  StatusOr<Receipt> Change(absl::FunctionRef<Status()> change);

  const Options options_;
  const Files files_;
  // Close destroys the storage, so use these four only while holding a pass from gate_.
  Storage storage_;
  DataDirectory* const directory_;
  StoreState& state_;
  std::unique_ptr<OpenChanges> changes_;
  bool began_blank_;

  CallGate gate_;
  // Makes a second call of Close wait until the first has finished.
  Mutex close_mutex_;
  std::unique_ptr<Prefetcher> prefetcher_;  // Null in a store that is memory only.
  const std::unique_ptr<Jobs> jobs_;
  Coordinator coordinator_{*this};
  Mutex group_host_mutex_;
  std::shared_ptr<GroupHost> group_host_ ABSL_GUARDED_BY(group_host_mutex_);
};

}  // namespace sparsekv
