// Variables at one instant, written as part files. Saves and recovery points are both made of it.
#pragma once

#include "engine/save/part_file.h"
#include "engine/save/serving_export.h"
#include "engine/variable/catalog.h"
#include "table/snapshot.h"

namespace sparsekv {

// Used by one thread, in the order of its methods.
class VariableSnapshot {
 public:
  // Hears how many more rows are done. An error stops the work.
  using Progress = absl::FunctionRef<Status(uint64_t rows)>;

  // Waits for its turn, calling `progress` with 0 now and then.
  static StatusOr<VariableSnapshot> Begin(Tiers& tiers, Snapshot::Use use, Progress progress);

  // Under the journal's lock. Takes the rows changed in epoch `since` or later. Cut must follow.
  void Add(VariablePtr variable, uint32_t since = 0,
           std::unique_ptr<ServingExport> serving = nullptr);
  void Cut() { snapshot_->Cut(); }

  // Gives each variable one layer, and syncs the parts.
  StatusOr<std::vector<SavedVariable>> Write(PartWriter& writer, uint64_t layer_id,
                                             Progress progress);

  // Both in the order of Add.
  std::span<const VariablePtr> variables() const { return variables_; }
  std::span<const Snapshot::Member> members() const { return snapshot_->members(); }

 private:
  VariableSnapshot(std::unique_ptr<Snapshot> snapshot, Snapshot::Use use)
      : snapshot_(std::move(snapshot)), use_(use) {}

  Status WriteRows(size_t member, const Records& rows, PartWriter& writer);

  std::unique_ptr<Snapshot> snapshot_;
  Snapshot::Use use_;
  std::vector<VariablePtr> variables_;
  std::vector<std::unique_ptr<ServingExport>> exports_;  // Null for a variable that is saved whole.
  std::vector<SavedVariable> saved_;
};

}  // namespace sparsekv
