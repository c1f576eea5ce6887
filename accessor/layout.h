// Where a spec's columns lie in a row's payload. The fields that a short row keeps come first:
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

// How to compute a column, as users see it, from a payload.
struct ColumnSource {
  enum class Kind : uint8_t {
    kBytes,     // Copied as stored.
    kNarrow,    // Half-precision or int8 weights, widened to float32.
    kDecayed,   // A show or click, with the decay since `decayed_at` applied.
    kAge,       // The periods since the stored clock.
    kExtended,  // 1 if the row is full. Nothing is stored.
  };

  Kind kind = Kind::kBytes;
  size_t offset = 0;
};

struct Layout {
  static constexpr size_t kNone = SIZE_MAX;

  // `spec` must be valid.
  explicit Layout(const VariableSpec& spec);

  // The fields that a row of this kind has, with the widest types first.
  std::vector<Field> FieldsOf(RowKind row_kind) const;

  // Byte offsets in the payload, or kNone for a field that the spec does not need.
  //
  // Show and click are stored as they were at the clock `decayed_at`, and decayed when used, so
  // that a shrink need not rewrite every row. While `decayed_at` is in the future, the row is in
  // its grace period: show and click do not decay, and a low score cannot expire the row.
  size_t count = kNone;
  size_t last_write = kNone;
  size_t show = kNone;
  size_t click = kNone;
  size_t decayed_at = kNone;
  size_t embed_state = kNone;
  size_t weights = 0;
  size_t state = 0;

  uint32_t short_weights = 0;  // How many weights a short row has.
  size_t short_bytes = 0;      // 0 if rows are never short.
  size_t payload_bytes = 0;
  std::vector<Field> fields;

  std::vector<Column> columns;
  std::vector<ColumnSource> sources;  // One for each column.
};

// A column's index in a list of columns, and its size in one row.
struct ColumnPlace {
  size_t index = 0;
  size_t bytes = 0;
};

// If there is no such column, the error lists the names that exist.
StatusOr<ColumnPlace> FindColumn(std::span<const Column> columns, std::string_view name);

// The weights that the main optimizer trains: all but the first weight of a click-through row.
inline RuleShape ShapeOf(const VariableSpec& spec) {
  return {spec.dim - (spec.accessor ? 1 : 0), spec.shape.has_value()};
}
// The optimizer of a click-through row's first weight, which PaddlePaddle calls "embed".
inline Optimizer EmbedOptimizerOf(const VariableSpec& spec) {
  return spec.accessor ? spec.accessor->embed_optimizer.value_or(spec.optimizer) : SGD{};
}

inline const MinCount* MinCountOf(const VariableSpec& spec) {
  return spec.admission ? std::get_if<MinCount>(&*spec.admission) : nullptr;
}

}  // namespace sparsekv
