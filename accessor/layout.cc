#include "accessor/layout.h"

#include <algorithm>

#include "accessor/precision.h"
#include "base/bytes.h"

namespace sparsekv {
namespace {

using Kind = ColumnSource::Kind;

size_t RoundUpToFloats(size_t bytes) {
  return DivideRoundingUp(bytes, sizeof(float)) * sizeof(float);
}

std::string_view TensorType(DType dtype) {
  return std::array{"F32", "F16", "BF16", "I8"}.at(static_cast<size_t>(dtype));
}

}  // namespace

Layout::Layout(const VariableSpec& spec) : short_weights(spec.accessor ? 1 : 0) {
  const auto add_field = [&](std::string_view name, std::string_view type, uint32_t width,
                             size_t element_bytes) {
    fields.push_back({std::string(name), type, width, payload_bytes, width * element_bytes});
    return std::exchange(payload_bytes, RoundUpToFloats(payload_bytes + fields.back().bytes));
  };
  const auto add_column = [&](std::string_view name, ColumnType type, uint32_t width, Kind kind,
                              size_t offset) {
    if (offset == kNone) return;
    columns.push_back({std::string(name), type, width});
    sources.push_back({kind, offset});
  };
  const auto add_state = [&](const std::string& prefix, const Rule& rule) {
    const size_t start = payload_bytes;
    for (const StateColumn& column : rule.state)
      add_field(prefix + column.name, "F32", column.width, sizeof(float));
    return start;
  };
  const auto add_state_columns = [&](size_t begin, size_t end) {
    for (const Field& field : fields) {
      if (field.offset >= begin && field.offset < end)
        add_column(field.name, ColumnType::kFloat32, field.width, Kind::kBytes, field.offset);
    }
  };

  if (MinCountOf(spec) != nullptr) count = add_field(kCount, "F64", 1, sizeof(double));
  if (spec.expiry || spec.accessor) last_write = add_field("last_write", "I64", 1, sizeof(int64_t));
  if (spec.accessor) {
    show = add_field(kShow, "F64", 1, sizeof(double));
    click = add_field(kClick, "F64", 1, sizeof(double));
    decayed_at = add_field("decayed_at", "I64", 1, sizeof(int64_t));
    embed_state = add_state("embed_", RuleOf(EmbedOptimizerOf(spec), {1}));
  }
  weights = add_field(kWeights, TensorType(spec.dtype), spec.dim, SizeOf(spec.dtype));
  if (spec.dtype == DType::kInt8) add_field("scale", "F32", 1, sizeof(float));
  state = add_state("", RuleOf(spec.optimizer, ShapeOf(spec)));
  if (count != kNone || spec.accessor)
    short_bytes = RoundUpToFloats(weights + short_weights * SizeOf(spec.dtype));

  add_column(kWeights, ColumnType::kFloat32, spec.dim,
             spec.dtype == DType::kFloat32 ? Kind::kBytes : Kind::kNarrow, weights);
  add_state_columns(state, payload_bytes);
  add_state_columns(embed_state, weights);
  add_column(kCount, ColumnType::kFloat64, 1, Kind::kBytes, count);
  add_column(kShow, ColumnType::kFloat64, 1, Kind::kDecayed, show);
  add_column(kClick, ColumnType::kFloat64, 1, Kind::kDecayed, click);
  add_column(kAge, ColumnType::kInt64, 1, Kind::kAge, last_write);
  add_column(kExtended, ColumnType::kInt64, 1, Kind::kExtended, spec.accessor ? 0 : kNone);
}

std::vector<Field> Layout::FieldsOf(RowKind row_kind) const {
  std::vector<Field> kept;
  for (Field field : fields) {
    if (row_kind == RowKind::kAbsent || (row_kind != RowKind::kFull && field.offset > weights))
      break;
    if (row_kind != RowKind::kFull && field.offset == weights) {
      field.bytes = field.bytes / field.width * short_weights;
      field.width = short_weights;
    }
    if (field.width != 0) kept.push_back(std::move(field));
  }
  std::ranges::sort(kept, std::greater(), [](const Field& field) {
    return std::pair(field.bytes / field.width, ~field.offset);
  });
  return kept;
}

StatusOr<ColumnPlace> FindColumn(std::span<const Column> columns, std::string_view name) {
  for (size_t i = 0; i < columns.size(); ++i) {
    if (columns[i].name == name) return ColumnPlace{i, columns[i].row_bytes()};
  }
  std::string known;
  for (const Column& column : columns) known += (known.empty() ? "" : ", ") + column.name;
  return InvalidArgument("no column \"{}\"; there are: {}", name, known);
}

std::vector<Column> ColumnsOf(const VariableSpec& spec) { return Layout(spec).columns; }

}  // namespace sparsekv
