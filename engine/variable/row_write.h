// A write to one variable: the accessor's arithmetic, applied to the table's rows.
#pragma once

#include "engine/variable/catalog.h"
#include "table/table_write.h"

namespace sparsekv {

// Turns an erase into one batch of a shrink. Such an erase advances the clock to `now`, and spares
// the keys whose rows have not expired.
struct Shrinkage {
  int64_t now = 0;
  double min_norm = 0;
  // Ignored if the variable's clock is already set.
  std::optional<int64_t> clock_origin = std::nullopt;
};

// Not thread-safe. Call Prepare, Sequence and Apply, in that order. The op must outlive it.
class RowWrite final : private RowEditor, private BatchEditor {
 public:
  RowWrite(VariablePtr variable, const WriteOp& op, MergedWrite merged, Leniency leniency,
           std::optional<Shrinkage> shrinkage = std::nullopt);

  // Does all that can fail, so that Sequence and Apply cannot.
  Status Prepare();
  // Takes the write's turn in the table, and updates the variable's counters. Call it under the
  // commit lock if the variable is shared. Apply must follow.
  void Sequence();
  // Returns how many rows it erased.
  size_t Apply() { return table_write_.Apply(turn_); }

  const Variable& variable() const { return *variable_; }

 private:
  RowAction Action() const;
  const float* Weights(size_t entry) const {
    return reinterpret_cast<const float*>(merged_.values(0)[entry]);
  }

  RowKind Edit(size_t entry, Key key, RowKind row_kind, std::byte* payload) const override;
  void Initialize(Key key, std::byte* payload) const override;
  void EditBatch(size_t first_entry, std::span<std::byte* const> payloads) const override;

  const VariablePtr variable_;
  const Accessor& accessor_;
  const WriteOp& op_;
  const MergedWrite merged_;
  const Leniency leniency_;
  const std::optional<Shrinkage> shrinkage_;
  TableWrite table_write_;
  uint64_t turn_ = 0;
  Accessor::Moment moment_;
};

// Writes, without the log, to a variable that no other thread can use yet.
Status WriteUnlogged(const VariablePtr& variable, const WriteOp& op, Leniency leniency);

}  // namespace sparsekv
