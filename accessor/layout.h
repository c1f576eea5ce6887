// Where a spec's columns lie in a row's payload. What a short row keeps comes first:
//
//   count, last_write, show, click, decayed_at, the first weight's state, weights, their state
#pragma once

#include <span>

#include "accessor/rule.h"
#include "base/row_kind.h"
#include "base/status.h"
#include "sparsekv/spec.h"

namespace sparsekv {

// A run of a payload's bytes, which saves keep as one tensor.
struct Field {
  std::string name;
  std::string_view type;  // As safetensors names it.
  uint32_t width = 0;
  size_t offset = 0;
  size_t bytes = 0;

  bool operator==(const Field&) const = default;
};

// How a column comes from a payload.
struct ColumnSource {
  enum class Kind : uint8_t { kBytes, kHalves, kDecayed, kAge, kExtended };

  Kind kind = Kind::kBytes;
  size_t offset = 0;
};

struct Layout {
  static constexpr size_t kNone = SIZE_MAX;

  // `spec` must be valid.
  explicit Layout(const VariableSpec& spec);

  // The fields that a row of this form has, with the widest types first.
  std::vector<Field> FieldsOf(RowKind row_kind) const;

  // Offsets, or kNone. The show and click are as they were at the clock `decayed_at`, so that a
  // shrink need not rewrite every row. While that lies ahead, the row is in its grace: its counts
  // do not decay, and its score cannot expire it.
  size_t count = kNone;
  size_t last_write = kNone;
  size_t show = kNone;
  size_t click = kNone;
  size_t decayed_at = kNone;
  size_t embed_state = kNone;
  size_t weights = 0;
  size_t state = 0;

  uint32_t short_weights = 0;  // Those that a short row has.
  size_t short_bytes = 0;      // 0 if rows are never short.
  size_t payload_bytes = 0;
  std::vector<Field> fields;

  std::vector<Column> columns;
  std::vector<ColumnSource> sources;  // Of each column.
};

// A column's place in a list, and its bytes for each key.
struct ColumnPlace {
  size_t index = 0;
  size_t bytes = 0;
};

// An error lists the columns that there are.
StatusOr<ColumnPlace> FindColumn(std::span<const Column> columns, std::string_view name);

// The weights that the variable's optimizer has, and the optimizer of the one before those.
inline RuleShape ShapeOf(const VariableSpec& spec) {
  return {spec.dim - (spec.accessor ? 1 : 0), spec.shape.has_value()};
}
inline Optimizer EmbedOptimizerOf(const VariableSpec& spec) {
  return spec.accessor ? spec.accessor->embed_optimizer.value_or(spec.optimizer) : SGD{};
}

inline const MinCount* MinCountOf(const VariableSpec& spec) {
  return spec.admission ? std::get_if<MinCount>(&*spec.admission) : nullptr;
}

}  // namespace sparsekv
