#include "engine/row_write.h"

#include <algorithm>

#include "accessor/vectors.h"

namespace sparsekv {

RowWrite::RowWrite(VariablePtr variable, const WriteOp& op, MergedWrite merged)
    : variable_(std::move(variable)),
      op_(op),
      merged_(std::move(merged)),
      replaces_row_(op.kind == WriteKind::kAssign &&
                    std::any_of(op.columns.begin(), op.columns.end(),
                                [](const ColumnIn& column) { return column.name == kWeights; })),
      table_write_(*variable_->table, merged_.batch(),
                   op.kind == WriteKind::kErase ? nullptr : static_cast<RowEditor*>(this)) {}

Status RowWrite::Prepare(bool overwrite_disk_rows) {
  return InVariable(table_write_.Prepare(overwrite_disk_rows), variable_->name);
}

void RowWrite::Sequence() {
  turn_ = variable_->table->TakeTurn();
  if (op_.kind != WriteKind::kPush) return;
  coefficients_ = variable_->accessor.rule().coefficients(++variable_->steps, op_.lr);
}

void RowWrite::Apply() { table_write_.Apply(turn_); }

void RowWrite::Initialize(Key key, std::byte* payload) const {
  if (!replaces_row_) variable_->accessor.Initialize(key, payload);
}

void RowWrite::Edit(size_t first_entry, std::span<std::byte* const> payloads) const {
  const Accessor& accessor = variable_->accessor;
  if (op_.kind == WriteKind::kAssign) {
    for (size_t i = 0; i < payloads.size(); ++i) {
      if (replaces_row_) accessor.ResetState(payloads[i]);
      for (size_t column = 0; column < merged_.places().size(); ++column) {
        const ColumnPlace& place = merged_.places()[column];
        std::memcpy(payloads[i] + place.offset, merged_.values(column)[first_entry + i],
                    place.bytes);
      }
    }
    return;
  }
  std::array<float*, kMaxRows> rows;
  std::array<const float*, kMaxRows> values;
  for (size_t i = 0; i < payloads.size(); ++i) {
    rows[i] = reinterpret_cast<float*>(payloads[i]);
    values[i] = reinterpret_cast<const float*>(merged_.values(0)[first_entry + i]);
  }
  if (op_.kind == WriteKind::kPush) {
    accessor.rule().kernel(coefficients_, accessor.spec().dim, rows.data(), values.data(),
                           payloads.size());
  } else {
    for (size_t i = 0; i < payloads.size(); ++i) AddTo(rows[i], values[i], accessor.spec().dim);
  }
}

Status WriteUnlogged(const VariablePtr& variable, const WriteOp& op, MergedWrite::Values values,
                     bool overwrite_disk_rows) {
  Tiers& tiers = variable->table->tiers();
  RequestSize size;
  ASSIGN_OR_RETURN(MergedWrite merged,
                   MergedWrite::From(op, variable->schema(), tiers.routes(), size, values));
  RETURN_IF_ERROR(tiers.WaitForRoom());
  RowWrite write(variable, op, std::move(merged));
  RETURN_IF_ERROR(write.Prepare(overwrite_disk_rows));
  write.Sequence();
  write.Apply();
  return OkStatus();
}

}  // namespace sparsekv
