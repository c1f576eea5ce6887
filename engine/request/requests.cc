#include "engine/request/requests.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <limits>

#include "accessor/dense.h"
#include "accessor/vectors.h"
#include "base/json.h"

namespace sparsekv {
namespace {

template <typename Byte>
StatusOr<std::vector<ColumnPlace>> PlaceColumns(std::span<const ColumnData<Byte>> given,
                                                size_t keys, Schema schema) {
  std::vector<ColumnPlace> places;
  for (const ColumnData<Byte>& column : given) {
    ASSIGN_OR_RETURN(const ColumnPlace place, FindColumn(schema.columns, column.name));
    if (column.bytes.size() != keys * place.bytes) {
      const uint32_t width = schema.columns[place.index].width;
      return InvalidArgument(
          "{}: got {} values, and {} keys of width {} need {}", column.name,
          static_cast<double>(column.bytes.size() * width) / static_cast<double>(place.bytes), keys,
          width, keys * width);
    }
    if (reinterpret_cast<uintptr_t>(column.bytes.data()) % alignof(float) != 0) {
      return InvalidArgument("{}: the values are not aligned", column.name);
    }
    for (const ColumnPlace& earlier : places) {
      if (earlier.index == place.index) return InvalidArgument("{} is given twice", column.name);
    }
    places.push_back(place);
  }
  return places;
}

size_t BytesPerKey(std::span<const ColumnPlace> places) {
  size_t bytes = 0;
  for (const ColumnPlace& place : places) bytes += place.bytes;
  return bytes;
}

template <typename Op>
Status CheckDense(const Op& op, const VariableSpec& spec) {
  if (op.shape != nullptr && spec.shape != *op.shape)
    return InvalidArgument("its shape has changed since this handle was taken; take a new one");
  if (!spec.shape) return OkStatus();
  const Key first = FirstBlockKey(op.variable);
  const size_t blocks = DivideRoundingUp(ElementCount(*spec.shape), spec.dim);
  for (const Key key : op.keys) {
    if (key - first >= blocks)
      return InvalidArgument("it is dense, and key {} is none of its {} blocks", key, blocks);
  }
  return OkStatus();
}

Status CheckPushColumns(const WriteOp& op, const VariableSpec& spec) {
  if (op.columns.empty() || op.columns[0].name != kWeights)
    return InvalidArgument("a push's first column must be \"{}\"", kWeights);
  for (const ColumnIn& column : std::span(op.columns).subspan(1)) {
    if (FindGiven(op, column.name) != &column)
      return InvalidArgument("{} is given twice", column.name);
    RETURN_IF_ERROR(CheckTallyName(column.name));
    if (column.name != kCount && !spec.accessor)
      return InvalidArgument("{} needs the click-through accessor", column.name);
    if (column.bytes.size() != op.keys.size() * sizeof(double)) {
      return InvalidArgument("{}: got {} bytes, and {} keys need a float64 each", column.name,
                             column.bytes.size(), op.keys.size());
    }
  }
  return OkStatus();
}

Status CheckKind(const WriteOp& op, const VariableSpec& spec) {
  if (op.lr && op.kind != WriteKind::kPush) return InvalidArgument("only a push takes a rate");
  if (op.lr && !(*op.lr >= 0 && *op.lr <= std::numeric_limits<float>::max())) {
    return InvalidArgument("lr must be finite and zero or more, not {}", *op.lr);
  }
  if (spec.dtype == DType::kInt8 && SumsRepeats(op.kind)) {
    return InvalidArgument(
        "its rows are int8, and cannot be trained; create it in another dtype, and load the export "
        "with weights_only");
  }
  switch (op.kind) {
    case WriteKind::kPush:
      return CheckPushColumns(op, spec);
    case WriteKind::kAdd:
      if (op.columns.size() == 1 && op.columns[0].name == kWeights) return OkStatus();
      return InvalidArgument("add takes the column \"{}\" alone", kWeights);
    case WriteKind::kAssign:
    case WriteKind::kInsert:
      return op.columns.empty() ? InvalidArgument("assign needs a column") : OkStatus();
    case WriteKind::kErase:
      if (spec.shape) return InvalidArgument("it is dense, so it has no rows to erase");
      return op.columns.empty() ? OkStatus() : InvalidArgument("erase takes no columns");
  }
  return InvalidArgument("unknown kind of write {}", static_cast<int>(op.kind));
}

template <typename T>
Status CheckBetween(const WriteOp& op, const ColumnIn& column, T low, T high) {
  const size_t count = column.bytes.size() / sizeof(T);
  for (size_t i = 0; i < count; ++i) {
    const T value = LoadUnaligned<T>(&column.bytes[i * sizeof(T)]);
    if (value >= low && value <= high) continue;
    return InvalidArgument("key {} has {} in its {}, which must be from {} to {}",
                           op.keys[i / (count / op.keys.size())], value, column.name, low, high);
  }
  return OkStatus();
}

Status CheckFinite(const WriteOp& op, const ColumnIn& column) {
  const std::span<const float> values = SpanOf<float>(column.bytes);
  if (AllFinite(values)) return OkStatus();
  // Stop one short of the end: another thread may have changed the array since AllFinite read it,
  // and `bad` must still point at a value.
  const auto bad =
      std::find_if_not(values.begin(), values.end() - 1, [](float x) { return std::isfinite(x); });
  const size_t position = (bad - values.begin()) / (values.size() / op.keys.size());
  return InvalidArgument("key {} has {} in its {}", op.keys[position], *bad,
                         op.kind == WriteKind::kPush ? "gradient" : column.name);
}

Status CheckValues(const WriteOp& op, Schema schema, std::span<const ColumnPlace> places) {
  for (size_t i = 0; i < op.columns.size(); ++i) {
    const ColumnIn& column = op.columns[i];
    const bool tally = op.kind == WriteKind::kPush && i != 0;
    switch (tally ? ColumnType::kFloat64 : schema.columns[places[i].index].type) {
      case ColumnType::kFloat32:
        RETURN_IF_ERROR(CheckFinite(op, column));
        break;
      case ColumnType::kFloat64:
        RETURN_IF_ERROR(CheckBetween(op, column, 0.0, kMaxTally));
        break;
      case ColumnType::kInt64:
        RETURN_IF_ERROR(CheckBetween<int64_t>(op, column, 0, column.name == kAge ? kMaxClock : 1));
    }
    const DType dtype = schema.spec.dtype;
    if (dtype != DType::kFloat32 && !SumsRepeats(op.kind) && column.name == kWeights)
      RETURN_IF_ERROR(CheckBetween(op, column, -LargestValue(dtype), LargestValue(dtype)));
  }
  return OkStatus();
}

StatusOr<std::vector<ColumnPlace>> PlaceRead(const ReadOp& op, Schema schema, RequestSize& size) {
  ASSIGN_OR_RETURN(auto places, PlaceColumns(std::span(op.columns), op.keys.size(), schema));
  RETURN_IF_ERROR(size.Add(op.keys.size(), BytesPerKey(places)));
  if (!op.found.empty() && op.found.size() != op.keys.size()) {
    return InvalidArgument("got room for {} answers, and {} keys", op.found.size(), op.keys.size());
  }
  RETURN_IF_ERROR(CheckDense(op, schema.spec));
  return places;
}

StatusOr<std::vector<ColumnPlace>> PlaceWrite(const WriteOp& op, Schema schema, RequestSize& size) {
  RETURN_IF_ERROR(CheckKind(op, schema.spec));
  const auto placed =
      std::span(op.columns).first(op.kind == WriteKind::kPush ? 1 : op.columns.size());
  ASSIGN_OR_RETURN(auto places, PlaceColumns(placed, op.keys.size(), schema));
  const size_t row_bytes = schema.columns[0].row_bytes();
  RETURN_IF_ERROR(size.Add(op.keys.size(), op.kind == WriteKind::kPush
                                               ? row_bytes + std::max(TalliesOf(schema.spec).size(),
                                                                      op.columns.size() - 1) *
                                                                 sizeof(double)
                                               : std::max(BytesPerKey(places), row_bytes)));
  RETURN_IF_ERROR(CheckDense(op, schema.spec));
  return places;
}

}  // namespace

Status CheckName(std::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes) {
    return InvalidArgument("a variable's name must have 1 to {} bytes, not {}", kMaxNameBytes,
                           name.size());
  }
  const auto control = [](unsigned char c) { return c < 0x20 || c == 0x7f; };
  if (std::any_of(name.begin(), name.end(), control) || !IsUtf8(name)) {
    return InvalidArgument("a variable's name must be UTF-8 text without control characters");
  }
  return OkStatus();
}

Status InVariable(const Status& status, std::string_view name) {
  return status.ok() ? status : WithContext(status, fmt::format("variable \"{}\"", name));
}

Status CheckCreate(std::string_view name, const VariableSpec& spec, const WriteOp* first_rows) {
  RETURN_IF_ERROR(CheckName(name));
  if (first_rows != nullptr &&
      (first_rows->variable != name || first_rows->kind != WriteKind::kAssign)) {
    return InVariable(InvalidArgument("its first rows must be an assign to it"), name);
  }
  return InVariable(Validate(spec), name);
}

Status CheckSameSpec(std::string_view name, const VariableSpec& present,
                     const VariableSpec& wanted) {
  if (present == wanted) return OkStatus();
  const Json whole = Json::parse(ToJson(present));
  Json has = whole;
  Json lacks = Json::parse(ToJson(wanted));
  for (const auto& [field, value] : whole.items()) {
    if (!lacks.contains(field) || lacks[field] != value) continue;
    has.erase(field);
    lacks.erase(field);
  }
  return InvalidArgument(
      "variable \"{}\" exists with {}, and not {}; configure it, or drop it first", name,
      has.dump(), lacks.dump());
}

Status CheckTallyName(std::string_view name) {
  if (name == kCount || name == kShow || name == kClick) return OkStatus();
  return InvalidArgument("a push cannot carry \"{}\"", name);
}

Status CheckShrink(const ShrinkOptions& options) {
  if (const int64_t now = options.now.value_or(0); now < 0 || now > kMaxClock)
    return InvalidArgument("now must be from 0 to {}, not {}", kMaxClock, now);
  if (options.min_norm >= 0 && std::isfinite(options.min_norm)) return OkStatus();
  return InvalidArgument("min_norm must be finite and zero or more, not {}", options.min_norm);
}

Status CheckClockJump(int64_t clock, uint64_t periods, const ShrinkOptions& options) {
  constexpr int64_t kLargestFactor = 1000;
  const uint64_t scale = std::max<uint64_t>({static_cast<uint64_t>(clock), periods, 1});
  if (options.allow_jump || !options.now || DivideRoundingUp(*options.now, kLargestFactor) <= scale)
    return OkStatus();
  return InvalidArgument(
      "now is {}, which is over {} times the clock ({}), so it may be in another unit; the clock "
      "cannot go back, and every row would count as old. If you mean it, give allow_jump "
      "(--allow-jump)",
      *options.now, kLargestFactor, clock);
}

Status RequestSize::Add(size_t keys, size_t value_bytes_per_key) {
  const size_t bytes_per_key = sizeof(Key) + value_bytes_per_key;
  if (keys > (kMaxRequestBytes - bytes_) / bytes_per_key) {
    return InvalidArgument(
        "{} keys of {} bytes each take the call past its limit of {} MiB; split it", keys,
        bytes_per_key, kMaxRequestBytes / kMiB);
  }
  bytes_ += keys * bytes_per_key;
  return OkStatus();
}

StatusOr<std::vector<ColumnPlace>> CheckRead(const ReadOp& op, Schema schema, RequestSize& size) {
  StatusOr<std::vector<ColumnPlace>> places = PlaceRead(op, schema, size);
  RETURN_IF_ERROR(InVariable(places.status(), op.variable));
  return places;
}

Status CheckWrite(const WriteOp& op, Schema schema, RequestSize& size) {
  const auto places = PlaceWrite(op, schema, size);
  return InVariable(places.ok() ? CheckValues(op, schema, *places) : places.status(), op.variable);
}

Status CheckValues(const WriteOp& op, Schema schema) {
  ASSIGN_OR_RETURN(const auto places, PlaceColumns(std::span(op.columns), op.keys.size(), schema));
  return CheckValues(op, schema, places);
}

StatusOr<MergedWrite> MergedWrite::From(const WriteOp& op, Schema schema, const Routes& routes,
                                        RequestSize& size, Values values) {
  MergedWrite write;
  RETURN_IF_ERROR(InVariable(write.Merge(op, schema, routes, size, values), op.variable));
  return write;
}

Status MergedWrite::Merge(const WriteOp& op, Schema schema, const Routes& routes, RequestSize& size,
                          Values values) {
  ASSIGN_OR_RETURN(places_, PlaceWrite(op, schema, size));
  if (values == Values::kMustBeFinite) RETURN_IF_ERROR(CheckValues(op, schema, places_));
  ASSIGN_OR_RETURN(batch_, KeyBatch::Group(op.keys, routes));
  if (!HasDistinctKeys(op)) batch_.MergeRepeats();

  for (size_t i = 0; i < places_.size(); ++i) names_.push_back(op.columns[i].name);
  for (const TallyColumn& tally : TalliesOf(schema.spec)) {
    if (op.kind != WriteKind::kPush) break;
    names_.push_back(tally.name);
    ASSIGN_OR_RETURN(places_.emplace_back(), FindColumn(schema.columns, tally.name));
  }

  const Entries entries = batch_.entries();
  values_ = Buffer<const std::byte*>(entries.size() * places_.size());
  if (SumsRepeats(op.kind)) {
    if (places_.size() > 1) SumTallies(op, schema.spec);
    return SumGradients(op);
  }
  for (size_t column = 0; column < places_.size(); ++column) {
    const std::byte* given = op.columns[column].bytes.data();
    const size_t bytes = places_[column].bytes;
    const std::byte** pointers = values_.data() + column * entries.size();
    for (size_t i = 0; i < entries.size(); ++i) pointers[i] = given + entries[i].position * bytes;
    for (const Repeat& repeat : batch_.repeats())
      pointers[repeat.entry] = given + repeat.position * bytes;
  }
  return OkStatus();
}

void MergedWrite::SumTallies(const WriteOp& op, const VariableSpec& spec) {
  tallies_.resize(batch_.entries().size());
  const std::byte** pointer = values_.data() + tallies_.size();
  for (const auto& [name, member] : TalliesOf(spec)) {
    const std::vector<double> sums = SumTally(batch_, op, name);
    for (size_t i = 0; i < sums.size(); ++i) {
      tallies_[i].*member = sums[i];
      *pointer++ = BytesOf(tallies_[i].*member).data();
    }
  }
}

Status MergedWrite::SumGradients(const WriteOp& op) {
  const size_t bytes = places_[0].bytes;
  if (AllFinite(SumRows(batch_, SpanOf<float>(op.columns[0].bytes), bytes / sizeof(float),
                        values_.data(), sums_)))
    return OkStatus();
  size_t bad = 0;
  while (AllFinite(SpanOf<float>(Bytes(values_[bad], bytes)))) ++bad;
  return InvalidArgument("the values for key {} overflow when summed", batch_.entries()[bad].key);
}

}  // namespace sparsekv
