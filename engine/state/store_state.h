// A store's variables and tables, and every logged change to them. Replay calls the same functions
// as the original calls did, so its results are bit-identical.
#pragma once

#include "engine/log/commit_order.h"
#include "engine/state/barriers.h"
#include "engine/state/staged_change.h"
#include "engine/variable/row_write.h"

namespace sparsekv {

// Thread-safe. After a change succeeds, commit_order().Acknowledge() makes it durable.
class StoreState {
 public:
  explicit StoreState(std::unique_ptr<Tiers> tiers) : tiers_(std::move(tiers)) {}
  ~StoreState() { tiers_->StopPurging(); }

  Status Write(const Origin& origin, std::span<const WriteOp> ops,
               MergedWrite::Values values = MergedWrite::Values::kMustBeFinite);
  // One batch of a shrink: moves the clock, and erases the op's keys whose rows have expired. It
  // waits for earlier writes, even with no keys. If `table` is not null, it fails once the variable
  // has another table. Returns how many rows it erased.
  StatusOr<size_t> Shrink(const WriteOp& erase, Shrinkage shrinkage, const Table* table);
  Status RecordGroup(const std::string& name, const std::string& json);
  // Logs a record that changes nothing, and is only for the backups. `note` is a JSON object with
  // the field "note". `check` runs under the commit lock.
  Status LogNote(const Json& note, std::span<const WriteOp> ops = {},
                 absl::FunctionRef<Status()> check = OkStatus);

  // Logs `record`, and puts the variables that were staged from it into the catalog. Returns those
  // that they replace, which are slow to free. With `check_room`, it first calls CheckRoomFor.
  StatusOr<std::vector<VariablePtr>> Install(const LogRecord& record, const StagedChange& staged,
                                             bool check_room);
  // Fails if the change would leave too many variables.
  Status CheckRoomFor(const StagedChange& staged) const;
  // Stages a change from its record and the parts in the data directory `root`.
  StatusOr<StagedChange> StageAgain(const LogRecord& record, const Files& files, const Path& root,
                                    const RowProgress& progress);

  // Holds new writes back. Once it returns, the ledger has every write that came in before. With a
  // scope, it also waits until those are applied.
  std::unique_ptr<Barriers::Barrier> HoldWrites(const Scope& scope);

  // Applies one log record. Nothing else may change the store state meanwhile. `root` is the data
  // directory, which has the parts of logged loads. Loads and configures call `progress`.
  Status Replay(Receipt place, const LogRecord& record, const Files& files, const Path& root,
                const RowProgress& progress);

  Tiers& tiers() { return *tiers_; }
  Catalog& catalog() { return catalog_; }
  CommitOrder& commit_order() { return commit_order_; }
  Barriers& barriers() { return barriers_; }

  ClusterRecord cluster() const;
  // Once the store is open, call it only in a commit's effect.
  void SetCluster(ClusterRecord record);

  // When this store last committed a save. Zero if it never has.
  std::atomic<std::chrono::steady_clock::time_point> last_save;

 private:
  struct WriteArguments {
    Origin origin;
    std::span<const WriteOp> ops;
    MergedWrite::Values values = MergedWrite::Values::kMustBeFinite;
    std::optional<Shrinkage> shrinkage = std::nullopt;
    const Table* table = nullptr;
  };

  // Calls TryWrite until it need not start over. Both return how many rows were erased.
  StatusOr<size_t> WriteUntilCurrent(const WriteArguments& arguments);
  // Fails and sets `start_over` if a variable was replaced, or a barrier was raised, before the
  // write could commit.
  StatusOr<size_t> TryWrite(const WriteArguments& arguments, bool& start_over);
  // Waits until all committed writes to the ops' variables are applied. A retry needs this, since
  // its first try may be committed but still being applied.
  void AwaitEarlierWrites(std::span<const WriteOp> ops);
  void AwaitEarlierWrites(std::string_view name);
  Status ReplayCatalogChange(const LogRecord& record, const Files& files, const Path& root,
                             const RowProgress& progress);

  std::unique_ptr<Tiers> tiers_;
  Catalog catalog_;
  CommitOrder commit_order_;
  Barriers barriers_;
  mutable Mutex cluster_mutex_;  // It may be taken under the commit lock.
  ClusterRecord cluster_ ABSL_GUARDED_BY(cluster_mutex_);
  Leniency leniency_;  // The default, except while a log record of format version 1 is replayed.
};

}  // namespace sparsekv
