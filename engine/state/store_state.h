// A store's state, and the logged changes to it. Replay goes through the same functions as the
// calls that it repeats, and so gives the same bits.
#pragma once

#include "engine/log/commit_order.h"
#include "engine/save/rebuild.h"
#include "engine/variable/catalog.h"
#include "engine/variable/row_write.h"

namespace sparsekv {

// Thread-safe. After a change succeeds, journal().Acknowledge() makes it durable.
class StoreState {
 public:
  explicit StoreState(std::unique_ptr<Tiers> tiers) : tiers_(std::move(tiers)) {}
  ~StoreState() { tiers_->StopPurging(); }

  Status Write(const Origin& origin, std::span<const WriteOp> ops,
               MergedWrite::Values values = MergedWrite::Values::kMustBeFinite);
  Status Create(const Origin& origin, std::string_view name, const VariableSpec& spec,
                const WriteOp* first_rows);
  Status Drop(const Origin& origin, std::string_view name);
  // One batch of a shrink, which returns once the writes before it are applied. Fails if `table`
  // is not null, and no longer the variable's. Returns how many rows went.
  StatusOr<size_t> Shrink(const WriteOp& erase, Shrinkage shrinkage, const Table* table);
  // Changes a spec in a way that keeps its rows.
  Status Respecify(const VariablePtr& variable, const VariableSpec& spec);
  // Puts `rewritten` in the place of `old`, which the caller has frozen.
  Status InstallRewritten(const VariablePtr& rewritten, const Variable& old);
  // Gives the variables that `load` built their names, all at once.
  Status InstallLoaded(std::span<const VariablePtr> built, const LoggedLoad& load);

  Status RecordGroup(const std::string& name, const std::string& json);

  // Returns once the writes before it are applied. Later ones wait for Catalog::Thaw.
  Status Freeze(const VariablePtr& variable);

  // `root` is the data directory, which has the parts of logged loads. Nothing else may use the
  // core meanwhile. `progress` hears from the records that take long.
  Status Replay(Receipt place, const LogRecord& record, const Files& files, const Path& root,
                const RowProgress& progress);

  Tiers& tiers() { return *tiers_; }
  Catalog& catalog() { return catalog_; }
  CommitOrder& commit_order() { return commit_order_; }

  // When this store last committed a save, or the clock's epoch.
  std::atomic<std::chrono::steady_clock::time_point> last_save;

 private:
  struct Writing {
    Origin origin;
    std::span<const WriteOp> ops;
    MergedWrite::Values values = MergedWrite::Values::kMustBeFinite;
    std::optional<Shrinkage> shrinkage = std::nullopt;
    const Table* table = nullptr;
  };

  // Both return how many rows were erased.
  StatusOr<size_t> WriteUntilCurrent(const Writing& writing);
  // Aborted with `stale` set if a variable was replaced or frozen meanwhile.
  StatusOr<size_t> TryWrite(const Writing& writing, bool& stale);
  // Waits until the writes that are already in order have been applied.
  void AwaitEarlierWrites(std::span<const WriteOp> ops);
  Status Install(std::span<const VariablePtr> built, const std::string& change,
                 const Variable* frozen);
  Status ReplayCatalogChange(const LogRecord& record, const Files& files, const Path& root,
                             const RowProgress& progress);

  std::unique_ptr<Tiers> tiers_;
  Catalog catalog_;
  CommitOrder commit_order_;
  Leniency leniency_;  // Changes only while an old record is replayed.
};

}  // namespace sparsekv
