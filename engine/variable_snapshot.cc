#include "engine/variable_snapshot.h"

namespace sparsekv {
namespace {

// The snapshot in the way writes at most the memory budget, so this is far more than it needs.
constexpr std::chrono::hours kLongestTurnWait{1};

}  // namespace

StatusOr<VariableSnapshot> VariableSnapshot::Begin(Tiers& tiers, Snapshot::Use use,
                                                   Progress progress) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestTurnWait;
  while (std::chrono::steady_clock::now() < deadline) {
    RETURN_IF_ERROR(progress(0));
    if (auto snapshot = Snapshot::Begin(tiers, use, std::chrono::seconds(1)))
      return VariableSnapshot(std::move(snapshot), use);
  }
  return Aborted("waited an hour for another save or for the disk");
}

void VariableSnapshot::Add(VariablePtr variable, uint32_t since) {
  snapshot_->Add(variable->table, since);
  saved_.push_back({variable->accessor.spec(), variable->accessor.stored_seed(), variable->steps});
  variables_.push_back(std::move(variable));
}

StatusOr<std::vector<SavedVariable>> VariableSnapshot::Write(PartWriter& writer, uint64_t layer_id,
                                                             Progress progress) {
  for (SavedVariable& saved : saved_) saved.layers.push_back({.id = layer_id});
  const auto write = [&](size_t member, const Records& rows) -> Status {
    RETURN_IF_ERROR(
        writer.Write(variables_[member]->accessor.columns(), rows, saved_[member].layers[0]));
    return progress(rows.size());
  };
  RETURN_IF_ERROR(snapshot_->ReadDirtyRows(write));
  if (use_ == Snapshot::Use::kSave) RETURN_IF_ERROR(snapshot_->ReadCleanRows(write));
  for (size_t i = 0; i < saved_.size(); ++i) {
    const Snapshot::Member& member = members()[i];
    saved_[i].rows = member.rows;
    RETURN_IF_ERROR(writer.WriteErased(
        use_ == Snapshot::Use::kSave ? member.erased : member.tombstones, saved_[i].layers[0]));
  }
  RETURN_IF_ERROR(writer.Finish());
  return std::move(saved_);
}

}  // namespace sparsekv
