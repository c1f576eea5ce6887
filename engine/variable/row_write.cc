#include "engine/variable/row_write.h"

#include <absl/container/fixed_array.h>

#include <algorithm>

#include "base/prefetch.h"

namespace sparsekv {

RowWrite::RowWrite(VariablePtr variable, const WriteOp& op, MergedWrite merged, Leniency leniency,
                   std::optional<Shrinkage> shrinkage)
    : variable_(std::move(variable)),
      accessor_(variable_->accessor),
      op_(op),
      merged_(std::move(merged)),
      leniency_(leniency),
      shrinkage_(shrinkage),
      table_write_(*variable_->table, merged_.batch(), Action(), PlacesOf(op)) {}

RowAction RowWrite::Action() const {
  if (op_.kind == WriteKind::kPush && accessor_.bare())
    return static_cast<const BatchEditor*>(this);
  if (op_.kind != WriteKind::kErase) return static_cast<const RowEditor*>(this);
  if (!shrinkage_) return Eraser();
  return Eraser{[this, min_norm = shrinkage_->min_norm](const Row& row) {
    return accessor_.Expired(moment_, min_norm, row.row_kind(), row.payload());
  }};
}

Status RowWrite::Prepare() { return InVariable(table_write_.Prepare(), variable_->name); }

void RowWrite::Sequence() {
  turn_ = variable_->table->TakeTurn();
  if (shrinkage_) variable_->clock = std::max(variable_->clock.load(), shrinkage_->now);
  if (shrinkage_ && shrinkage_->clock_origin && !variable_->clock_is_set) {
    variable_->clock_origin = *shrinkage_->clock_origin;
    variable_->clock_is_set = true;
  }
  if (RoundsAtRandom(op_.kind, accessor_.spec())) ++variable_->writes;
  if (op_.kind == WriteKind::kPush) {
    ++variable_->steps;
    moment_ = accessor_.MomentOfPush(variable_->counters(), op_.lr);
  } else {
    moment_.counters = variable_->counters();
  }
  moment_.leniency = leniency_;
}

RowKind RowWrite::Edit(size_t entry, Key key, RowKind row_kind, std::byte* payload) const {
  if (op_.kind == WriteKind::kPush)
    return accessor_.Push(moment_, key, Weights(entry), merged_.tallies(entry), row_kind, payload);
  if (op_.kind == WriteKind::kAdd)
    return accessor_.Add(moment_, key, Weights(entry), row_kind, payload);
  if (op_.kind == WriteKind::kInsert && (row_kind == RowKind::kFull || row_kind == RowKind::kShort))
    return row_kind;
  absl::FixedArray<ColumnValue, 8> values(merged_.places().size());
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = {merged_.places()[i].index, merged_.values(i)[entry]};
  return accessor_.Assign(moment_, key, values, row_kind, payload);
}

void RowWrite::Initialize(Key key, std::byte* payload) const {
  accessor_.Start(key, moment_.counters.clock, payload);
}

void RowWrite::EditBatch(size_t first_entry, std::span<std::byte* const> payloads) const {
  const size_t dim = accessor_.spec().dim;
  std::array<RowUpdate, kMaxRows> rows;
  for (size_t i = 0; i < payloads.size(); ++i) {
    auto* weights = reinterpret_cast<float*>(payloads[i]);
    rows[i] = {weights, weights + dim, Weights(first_entry + i)};
  }
  // Prefetch later gradients. They lie in the caller's order, not the batch's, so the CPU cannot
  // predict their addresses.
  const size_t later = first_entry + 2 * kMaxRows;
  const size_t bytes = std::min<size_t>(dim * sizeof(float), 512);
  for (size_t i = later; i < std::min(later + kMaxRows, merged_.batch().entries().size()); ++i)
    PrefetchBytes(Weights(i), bytes);
  accessor_.kernel()(moment_.step.coefficients, dim, std::span(rows).first(payloads.size()));
}

Status WriteUnlogged(const VariablePtr& variable, const WriteOp& op, Leniency leniency) {
  Tiers& tiers = variable->table->tiers();
  RequestSize size;
  ASSIGN_OR_RETURN(MergedWrite merged,
                   MergedWrite::From(op, variable->schema(), tiers.routes(), size));
  RETURN_IF_ERROR(tiers.WaitForRoom());
  RowWrite write(variable, op, std::move(merged), leniency);
  RETURN_IF_ERROR(write.Prepare());
  write.Sequence();
  write.Apply();
  return OkStatus();
}

}  // namespace sparsekv
