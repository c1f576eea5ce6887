#include "tests/support/model.h"

namespace sparsekv {
namespace {

struct Sum {
  Floats values;
  Tallies tallies{0, 0, 0};
};

std::map<Key, Sum> SumByKey(const WriteOp& op, size_t dim) {
  std::map<Key, Sum> sums;
  for (size_t i = 0; i < op.keys.size(); ++i) {
    const auto given = [&](std::string_view name, double fallback) {
      const auto column = std::ranges::find(op.columns, name, &ColumnIn::name);
      return column == op.columns.end() ? fallback : SpanOf<double>(column->bytes)[i];
    };
    Sum& sum = sums.try_emplace(op.keys[i], Sum{Floats(dim)}).first->second;
    for (size_t j = 0; j < dim; ++j)
      sum.values[j] += SpanOf<float>(op.columns[0].bytes)[i * dim + j];
    sum.tallies.count += given(kCount, 1);
    sum.tallies.show += given(kShow, given(kCount, 1));
    sum.tallies.click += given(kClick, 0);
  }
  return sums;
}

}  // namespace

void ModelVariable::Write(const WriteOp& op) {
  const bool push = op.kind == WriteKind::kPush;
  const bool sums = push || op.kind == WriteKind::kAdd;
  counters.steps += push ? 1 : 0;
  counters.writes += sums && spec().dtype != DType::kFloat32 ? 1 : 0;
  const auto moment = push ? accessor.MomentOfPush(counters, op.lr) : Accessor::Moment{counters};
  const auto change = [&](Key key, const std::function<RowKind(RowKind, std::byte*)>& how) {
    ModelRow& row = rows[key];
    row.payload.resize(accessor.layout().payload_bytes);
    row.row_kind = how(row.row_kind, row.payload.data());
    if (row.row_kind == RowKind::kAbsent) rows.erase(key);
  };
  if (sums) {
    for (const auto& entry : SumByKey(op, spec().dim)) {
      const Key key = entry.first;
      const Sum& sum = entry.second;
      change(key, [&](RowKind row_kind, std::byte* payload) {
        return push ? accessor.Push(moment, key, sum.values.data(), sum.tallies, row_kind, payload)
                    : accessor.Add(moment, key, sum.values.data(), row_kind, payload);
      });
    }
    return;
  }
  std::map<Key, std::vector<ColumnValue>> last;
  for (size_t i = 0; i < op.keys.size(); ++i) {
    std::vector<ColumnValue>& values = last[op.keys[i]] = {};
    for (const ColumnIn& column : op.columns) {
      const ColumnPlace place = Must(FindColumn(accessor.columns(), column.name));
      values.push_back({place.index, &column.bytes[i * place.bytes]});
    }
  }
  for (const auto& entry : last) {
    change(entry.first, [&](RowKind row_kind, std::byte* payload) {
      if (op.kind == WriteKind::kInsert && Has(entry.first)) return row_kind;
      return op.kind == WriteKind::kErase
                 ? RowKind::kAbsent
                 : accessor.Assign(moment, entry.first, entry.second, row_kind, payload);
    });
  }
}

std::string ModelVariable::Read(Key key, size_t column, Missing missing) const {
  std::vector<std::byte> value(accessor.columns()[column].row_bytes());
  ModelRow row = Has(key) ? rows.at(key) : ModelRow();
  row.payload.resize(accessor.layout().payload_bytes);
  if (!Has(key) && missing == Missing::kInit)
    row.row_kind = accessor.Start(key, counters.clock, row.payload.data());
  if (row.visible())
    accessor.Read(column, counters.clock, row.row_kind, row.payload.data(), value.data());
  return std::string(AsText(value));
}

uint64_t ModelVariable::Shrink(const ShrinkOptions& options) {
  const int64_t before = counters.users_clock();
  const int64_t now = std::max(before, options.now.value_or(before + 1));
  if (!counters.clock_is_set && now != before + 1) counters.clock_origin = now - counters.clock;
  counters.clock = now - counters.clock_origin;
  counters.clock_is_set |= options.now.has_value();
  uint64_t dropped = 0;
  std::erase_if(rows, [&](const auto& entry) {
    const ModelRow& row = entry.second;
    const bool expired =
        accessor.Expired({counters}, options.min_norm, row.row_kind, row.payload.data());
    dropped += expired && row.visible() ? 1 : 0;
    return expired;
  });
  return dropped;
}

ModelVariable ModelVariable::As(const Accessor& to, RowConverter::Keep keep, Counters next) const {
  ModelVariable result{to, next};
  const RowConverter converter(spec(), to, keep, next.clock);
  for (const auto& [key, row] : rows) {
    ModelRow converted{.payload = std::vector<std::byte>(to.layout().payload_bytes)};
    converted.row_kind =
        converter.Convert(row.row_kind, row.payload.data(), converted.payload.data());
    if (converted.row_kind != RowKind::kAbsent) result.rows[key] = converted;
  }
  return result;
}

VariableImage ModelVariable::Image() const {
  VariableImage image{.spec = spec(), .steps = counters.steps, .clock = counters.users_clock()};
  for (const auto& [key, row] : rows) {
    image.waiting_keys += row.visible() ? 0 : 1;
    for (size_t column = 0; row.visible() && column < accessor.columns().size(); ++column)
      image.rows[key] += Read(key, column, Missing::kZeros);
  }
  return image;
}

}  // namespace sparsekv
