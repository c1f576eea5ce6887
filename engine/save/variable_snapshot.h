// Reads variables as they were at one cut. Saves and recovery points write them as parts, and a
// resize sends them to other servers.
#pragma once

#include "engine/save/part_file.h"
#include "engine/save/serving_export.h"
#include "engine/variable/catalog.h"
#include "table/snapshot.h"

namespace sparsekv {

// Not thread-safe. Call Begin, PauseEviction, Add for each variable, Cut, and then Read or
// Write.
class VariableSnapshot {
 public:
  // Called with the number of rows done since the last call. Returning an error stops the work.
  using Progress = absl::FunctionRef<Status(uint64_t rows)>;

  // Waits until no other snapshot is in the way, and calls `progress` with 0 about once a second.
  static StatusOr<VariableSnapshot> Begin(Tiers& tiers, Snapshot::Use use, Progress progress);
  // Waits likewise for a pass of eviction to end. From here to Write, a write may wait for memory.
  Status PauseEviction(Progress progress);

  // Includes the variable's rows that changed in epoch `since` or later. With `serving`, they are
  // converted as they are written. Call it under the commit lock. Cut must follow.
  void Add(VariablePtr variable, uint32_t since = 0,
           std::unique_ptr<ServingExport> serving = nullptr);
  void Cut() { snapshot_->Cut(); }

  // Gives `sink` all of the rows, and checks their number.
  Status Read(Snapshot::Sink sink);
  // Writes and syncs the parts. Returns each variable's description, with one layer.
  StatusOr<std::vector<SavedVariable>> Write(PartWriter& writer, uint64_t layer_id,
                                             Progress progress);

  // Both are in the order of the calls to Add.
  std::span<const VariablePtr> variables() const { return variables_; }
  std::span<const Snapshot::Source> sources() const { return snapshot_->sources(); }

 private:
  VariableSnapshot(std::unique_ptr<Snapshot> snapshot, Snapshot::Use use)
      : snapshot_(std::move(snapshot)), use_(use) {}

  Status WriteRows(size_t source_index, const Records& rows, PartWriter& writer);

  std::unique_ptr<Snapshot> snapshot_;
  Snapshot::Use use_;
  std::vector<VariablePtr> variables_;
  // Null for a variable that is not converted.
  std::vector<std::unique_ptr<ServingExport>> exports_;
  std::vector<SavedVariable> saved_;
};

}  // namespace sparsekv
