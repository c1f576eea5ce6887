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

// Settings that are not public. None of them changes a result.
struct Tuning {
  Files files = Files();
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
  Status Write(std::span<const WriteOp> ops) override;
  Status Configure(std::string_view name, const SpecChanges& changes) override;
  StatusOr<uint64_t> Shrink(std::string_view name, const ShrinkOptions& options) override {
    return coordinator_.Shrink(name, options);
  }
  StatusOr<StoreStats> Stats(std::optional<std::string_view> name) override {
    return Describe(name, /*exact=*/true);
  }
  // A follower's counts are exact only once it has merged the last save.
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
  Status Close() override;
  StatusOr<std::shared_ptr<const KnownSchema>> FindSchema(std::string_view name,
                                                          Lookup lookup) override;

  // The same changes, applied once however often `origin` sends them. Nothing may change their
  // arrays meanwhile; CopyOf sees to that.
  StatusOr<Receipt> CreateFrom(const Origin& origin, std::string_view name,
                               const VariableSpec& spec, const WriteOp* first_rows);
  StatusOr<Receipt> DropFrom(const Origin& origin, std::string_view name);
  StatusOr<Receipt> WriteFrom(const Origin& origin, std::span<const WriteOp> ops);
  WriteCopy CopyOf(std::span<const WriteOp> ops) const;

  Status CheckReceipt(Receipt receipt);
  StatusOr<Receipt> LatestReceipt();
  // Jobs for a remote coordinator, confined to `save_root`. Close waits for them.
  std::unique_ptr<Jobs> NewJobs(const std::optional<Path>& save_root);
  Status MakeRecoveryPoint();
  std::optional<std::chrono::duration<double>> AgeOfLastSave();

  // What groups of trainers keep in the log. See Ledger.
  Status RecordGroup(const std::string& name, const std::string& json);
  StatusOr<RetryLedger::Groups> Groups();
  StatusOr<uint64_t> LastSequence(uint64_t writer);
  // Where the groups that use this store meet. It lives as long as the store, so that a message
  // outlasts its sender. The engine cannot see the class, so the first caller's `make` builds it.
  StatusOr<std::shared_ptr<GroupHost>> SharedGroupHost(
      absl::FunctionRef<StatusOr<std::shared_ptr<GroupHost>>()> make);

  const Options& options() const { return options_; }

 private:
  size_t count() const override { return 1; }
  StatusOr<std::vector<PhaseReply>> RunPhase(std::vector<PhaseRequest> requests,
                                             bool accept_loss) override;
  StatusOr<Receipt> Change(absl::FunctionRef<Status()> change);

  const Options options_;
  const Files files_;
  // These three are valid while the gate is open.
  Storage storage_;
  DataDirectory* const directory_;
  StoreState& state_;

  CallGate gate_;
  Mutex close_mutex_;
  std::unique_ptr<ThreadPool> prefetchers_;  // Null in a store that is memory only.
  const std::unique_ptr<Jobs> jobs_;
  Coordinator coordinator_{*this};
  Mutex group_host_mutex_;
  std::shared_ptr<GroupHost> group_host_ ABSL_GUARDED_BY(group_host_mutex_);
};

}  // namespace sparsekv
