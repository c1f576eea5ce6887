// The implementation of LargeScaleKV, with the extra calls that a server and the tests need.
#pragma once

#include "base/call_gate.h"
#include "base/mutex.h"
#include "engine/job/coordinator.h"
#include "engine/open_source.h"
#include "engine/request/write_copy.h"
#include "engine/state/recovery_progress.h"

namespace sparsekv {

class GroupHost;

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
};

class Engine final : public LargeScaleKV, private Participants {
 public:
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
  Status Close() override;
  StatusOr<std::shared_ptr<const KnownSchema>> FindSchema(std::string_view name,
                                                          Lookup lookup) override;

  // Create, Drop and Write for callers that retry: each is applied once, however often `origin`
  // sends it. The ops' arrays must not change during the call. If they might, pass CopyOf(ops).
  StatusOr<Receipt> CreateFrom(const Origin& origin, std::string_view name,
                               const VariableSpec& spec, const WriteOp* first_rows);
  StatusOr<Receipt> DropFrom(const Origin& origin, std::string_view name);
  StatusOr<Receipt> WriteFrom(const Origin& origin, std::span<const WriteOp> ops);
  WriteCopy CopyOf(std::span<const WriteOp> ops) const;

  // Fails if the store has lost the write that `receipt` acknowledged.
  Status CheckReceipt(Receipt receipt);
  StatusOr<Receipt> LatestReceipt();
  // Returns a runner for the jobs that clients start. Their paths must lie under `save_root`, if it
  // is given. Close waits for the jobs that are running.
  std::unique_ptr<Jobs> NewJobs(const std::optional<Path>& save_root);
  Status MakeRecoveryPoint();
  std::optional<std::chrono::duration<double>> AgeOfLastSave();

  // The state of groups of trainers that must survive a restart. See RetryLedger.
  Status RecordGroup(const std::string& name, const std::string& json);
  StatusOr<RetryLedger::Groups> Groups();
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
  StatusOr<std::vector<PhaseReply>> RunPhase(std::vector<PhaseRequest> requests,
                                             bool accept_loss) override;
  // Runs `change` once the log has room, and waits until it is as durable as the options promise.
  StatusOr<Receipt> Change(absl::FunctionRef<Status()> change);

  const Options options_;
  const Files files_;
  // Close destroys the storage, so use these three only while holding a pass from gate_.
  Storage storage_;
  DataDirectory* const directory_;
  StoreState& state_;

  CallGate gate_;
  // Makes a second call of Close wait until the first has finished.
  Mutex close_mutex_;
  std::unique_ptr<ThreadPool> prefetchers_;  // Null in a store that is memory only.
  const std::unique_ptr<Jobs> jobs_;
  Coordinator coordinator_{*this};
  Mutex group_host_mutex_;
  std::shared_ptr<GroupHost> group_host_ ABSL_GUARDED_BY(group_host_mutex_);
};

}  // namespace sparsekv
