// A store's variables and tables, and every logged change to them. Replay calls the same functions
// as the original calls did, so its results are bit-identical.
#pragma once

#include "engine/log/commit_order.h"
#include "engine/save/rebuild.h"
#include "engine/variable/catalog.h"
#include "engine/variable/row_write.h"

namespace sparsekv {

// Thread-safe. After a change succeeds, commit_order().Acknowledge() makes it durable.
class StoreState {
 public:
  explicit StoreState(std::unique_ptr<Tiers> tiers) : tiers_(std::move(tiers)) {}
  ~StoreState() { tiers_->StopPurging(); }

  Status Write(const Origin& origin, std::span<const WriteOp> ops,
               MergedWrite::Values values = MergedWrite::Values::kMustBeFinite);
  Status Create(const Origin& origin, std::string_view name, const VariableSpec& spec,
                const WriteOp* first_rows);
  Status Drop(const Origin& origin, std::string_view name);
  // One batch of a shrink: moves the clock, and erases the op's keys whose rows have expired. It
  // waits for earlier writes, even with no keys. If `table` is not null, it fails once the variable
  // has another table. Returns how many rows it erased.
  StatusOr<size_t> Shrink(const WriteOp& erase, Shrinkage shrinkage, const Table* table);
  // Gives the variable a new spec, under which its rows need no rewriting. See KeepsRows.
  Status Respecify(const VariablePtr& variable, const VariableSpec& spec);
  // Puts `rewritten` in the place of `old`, which the caller has frozen.
  Status InstallRewritten(const VariablePtr& rewritten, const Variable& old);
  // Puts the variables that `load` built into the catalog, in one commit.
  Status InstallLoaded(std::span<const VariablePtr> built, const LoggedLoad& load);

  Status RecordGroup(const std::string& name, const std::string& json);

  // Makes new writes to the variable wait for Catalog::Thaw, and waits for earlier ones to be
  // applied.
  Status Freeze(const VariablePtr& variable);

  // Applies one log record. Nothing else may use the store state meanwhile. `root` is the data
  // directory, which has the parts of logged loads. Loads and configures call `progress`.
  Status Replay(Receipt place, const LogRecord& record, const Files& files, const Path& root,
                const RowProgress& progress);

  Tiers& tiers() { return *tiers_; }
  Catalog& catalog() { return catalog_; }
  CommitOrder& commit_order() { return commit_order_; }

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

  // Calls TryWrite until the write is not stale. Both return how many rows were erased.
  StatusOr<size_t> WriteUntilCurrent(const WriteArguments& arguments);
  // Fails and sets `stale` if a variable was replaced or frozen before the write could commit.
  StatusOr<size_t> TryWrite(const WriteArguments& arguments, bool& stale);
  // Waits until all committed writes to the ops' variables are applied. A retry needs this, since
  // its first try may be committed but still being applied.
  void AwaitEarlierWrites(std::span<const WriteOp> ops);
  Status Install(std::span<const VariablePtr> built, const std::string& change,
                 const Variable* frozen);
  Status ReplayCatalogChange(const LogRecord& record, const Files& files, const Path& root,
                             const RowProgress& progress);

  std::unique_ptr<Tiers> tiers_;
  Catalog catalog_;
  CommitOrder commit_order_;
  Leniency leniency_;  // The default, except while a log record of format version 1 is replayed.
};

}  // namespace sparsekv
