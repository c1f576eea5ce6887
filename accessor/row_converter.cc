#include "accessor/row_converter.h"

#include <algorithm>
#include <cstring>

#include "accessor/scratch.h"

namespace sparsekv {
namespace {

bool SameRule(const VariableSpec& from, const VariableSpec& to) {
  return from.optimizer.index() == to.optimizer.index();
}

// Whether the first weight's optimizer state can be kept. It cannot if the main optimizer changes,
// since that resets the step count that the two share.
bool SameEmbedRule(const VariableSpec& from, const VariableSpec& to) {
  return SameRule(from, to) && EmbedOptimizerOf(from).index() == EmbedOptimizerOf(to).index();
}

}  // namespace

bool KeepsRows(const VariableSpec& from, const VariableSpec& to) {
  return SameEmbedRule(from, to) && Layout(from).fields == Layout(to).fields;
}

VariableSpec ServingSpec(const VariableSpec& spec, std::optional<DType> dtype) {
  return {.dim = spec.dim,
          .optimizer = SGD{},
          .initializer = spec.accessor ? Constant{0} : spec.initializer,
          .seed = spec.seed,
          .shape = spec.shape,
          .dtype = spec.shape ? spec.dtype : dtype.value_or(spec.dtype)};
}

RowConverter::RowConverter(const VariableSpec& from, const Accessor& to, Keep keep, int64_t clock,
                           Leniency leniency)
    : to_(to),
      keep_(keep),
      moment_{.counters = {.clock = clock}, .leniency = leniency},
      from_dtype_(from.dtype) {
  const Layout old(from);
  const Layout& next = to.layout();
  from_weights_ = old.weights;
  if (keep == Keep::kWeightsOnly) return;
  for (const Field& field : next.fields) {
    const auto source = std::ranges::find(old.fields, field.name, &Field::name);
    const bool fits = field.offset >= next.state         ? SameRule(from, to.spec())
                      : field.offset == next.weights     ? false
                      : field.offset >= next.embed_state ? SameEmbedRule(from, to.spec())
                                                         : true;
    if (!fits || source == old.fields.end() || source->bytes != field.bytes) continue;
    copies_.push_back({source->offset, field.offset, field.bytes});
    keeps_count_ |= field.offset == next.count;
  }
}

RowKind RowConverter::Convert(RowKind row_kind, const std::byte* from, std::byte* to) const {
  const VariableSpec& spec = to_.spec();
  if (row_kind == RowKind::kWaiting && !keeps_count_) return RowKind::kAbsent;
  if (row_kind == RowKind::kShort && !spec.accessor) row_kind = RowKind::kFull;
  to_.Clear(moment_.counters.clock, to);
  if (keep_ == Keep::kWeightsOnly) to_.GrantGrace(moment_, to);
  to_.ResetState(row_kind, to);
  if (from_dtype_ == spec.dtype) {
    std::memcpy(to + to_.layout().weights, from + from_weights_, StoredBytes(spec.dtype, spec.dim));
  } else {
    Scratch weights(spec.dim);
    Widen(from_dtype_, from + from_weights_, weights);
    Narrow(spec.dtype, weights, to + to_.layout().weights);
  }
  for (const Copy& copy : copies_) std::memcpy(to + copy.to, from + copy.from, copy.bytes);
  return row_kind;
}

}  // namespace sparsekv
