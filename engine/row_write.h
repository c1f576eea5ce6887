// A write to one variable: the accessor's arithmetic, applied to the table's rows.
#pragma once

#include "engine/catalog.h"
#include "table/table_write.h"

namespace sparsekv {

// Used by one thread, in the order of its methods. It points into the op.
class RowWrite final : private RowEditor {
 public:
  RowWrite(VariablePtr variable, const WriteOp& op, MergedWrite merged);

  // All that can fail.
  Status Prepare(bool overwrite_disk_rows = false);
  // Gives the write its place in the variable's order, and a push its step number. Call it under
  // the journal's lock if the variable is shared. Apply must follow.
  void Sequence();
  void Apply();

  const Variable& variable() const { return *variable_; }

 private:
  void Initialize(Key key, std::byte* payload) const override;
  void Edit(size_t first_entry, std::span<std::byte* const> payloads) const override;

  const VariablePtr variable_;
  const WriteOp& op_;
  const MergedWrite merged_;
  const bool replaces_row_;
  TableWrite table_write_;
  uint64_t turn_ = 0;
  Coefficients coefficients_{};
};

// Writes, without the log, to a variable that no other thread can use yet.
Status WriteUnlogged(const VariablePtr& variable, const WriteOp& op, MergedWrite::Values values,
                     bool overwrite_disk_rows = false);

}  // namespace sparsekv
