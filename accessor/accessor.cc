#include "accessor/accessor.h"

#include <algorithm>

#include "accessor/initializer.h"
#include "accessor/scratch.h"
#include "accessor/vectors.h"
#include "base/hash.h"

namespace sparsekv {
namespace {

using Kind = ColumnSource::Kind;

enum class Purpose : uint8_t { kAdmission = 1, kRounding = 2 };

uint64_t RandomBits(uint64_t seed, Purpose purpose, Key key, uint64_t number) {
  const std::array<uint64_t, 2> words{key, number};
  return HashBytes(BytesOf(words), seed + static_cast<uint64_t>(purpose));
}

float* FloatsAt(std::byte* payload, size_t offset) {
  return reinterpret_cast<float*>(payload + offset);
}

double Increase(std::byte* tally, double amount) {
  const double sum = LoadUnaligned<double>(tally) + amount;
  StoreUnaligned(tally, sum);
  return sum;
}

// Never negative, although a read may meet a row that was stamped after the read took `clock`.
int64_t PeriodsSince(int64_t clock, const std::byte* stamp) {
  return clock - std::clamp(LoadUnaligned<int64_t>(stamp), -kMaxClock, clock);
}

// Avoids std::pow, whose result differs between machines.
double Power(double base, uint64_t exponent) {
  double power = 1;
  for (; exponent != 0; exponent /= 2, base *= base) power *= exponent % 2 != 0 ? base : 1;
  return power;
}

}  // namespace

uint64_t StoredSeed(const VariableSpec& spec, std::string_view name) {
  return HashBytes(AsBytes(name), spec.seed);
}

std::span<const TallyColumn> TalliesOf(const VariableSpec& spec) {
  static constexpr std::array<TallyColumn, 3> kAll{
      {{kCount, &Tallies::count}, {kShow, &Tallies::show}, {kClick, &Tallies::click}}};
  return std::span(kAll).first(spec.accessor ? 3 : 1).subspan(MinCountOf(spec) != nullptr ? 0 : 1);
}

Accessor::Accessor(const VariableSpec& spec, uint64_t stored_seed)
    : spec_(spec),
      stored_seed_(stored_seed),
      layout_(spec),
      updater_(spec.optimizer, ShapeOf(spec), spec.dtype),
      embed_updater_(EmbedOptimizerOf(spec), {1}, spec.dtype) {}

Accessor::Moment Accessor::MomentOfPush(Counters counters, std::optional<double> lr) const {
  Moment moment{counters, updater_.StepAt(counters.steps, lr.value_or(updater_.lr()))};
  if (!spec_.accessor) return moment;
  double embed_lr = embed_updater_.lr();
  if (lr) embed_lr = updater_.lr() == 0 ? *lr : *lr * (embed_lr / updater_.lr());
  moment.embed_step = embed_updater_.StepAt(counters.steps, embed_lr);
  return moment;
}

RowKind Accessor::Start(Key key, int64_t clock, std::byte* payload) const {
  if (layout_.weights != 0 || spec_.dtype != DType::kFloat32) Clear(clock, payload);
  if (spec_.accessor) return RowKind::kShort;
  Extend(key, payload);
  return RowKind::kFull;
}

void Accessor::Clear(int64_t clock, std::byte* payload) const {
  std::memset(payload, 0, layout_.payload_bytes);
  for (const size_t stamp : {layout_.last_write, layout_.decayed_at}) {
    if (stamp != Layout::kNone) StoreUnaligned(payload + stamp, clock);
  }
  ResetState(RowKind::kShort, payload);
}

void Accessor::ResetState(RowKind row_kind, std::byte* payload) const {
  if (spec_.accessor) embed_updater_.ResetState(FloatsAt(payload, layout_.embed_state));
  if (row_kind == RowKind::kFull) updater_.ResetState(FloatsAt(payload, layout_.state));
}

void Accessor::Extend(Key key, std::byte* payload) const {
  const size_t count = spec_.dim - layout_.short_weights;
  if (spec_.dtype == DType::kFloat32) {
    FirstWeights(spec_.initializer, stored_seed_, key,
                 {FloatsAt(payload, extension_offset()), count});
  } else {
    Scratch weights(count);
    FirstWeights(spec_.initializer, stored_seed_, key, weights);
    Narrow(spec_.dtype, weights, payload + extension_offset());
  }
  updater_.ResetState(FloatsAt(payload, layout_.state));
}

double Accessor::DecaySince(int64_t clock, const std::byte* payload) const {
  return Power(spec_.accessor->show_click_decay_rate,
               PeriodsSince(clock, payload + layout_.decayed_at));
}

void Accessor::Touch(int64_t clock, std::byte* payload) const {
  if (layout_.last_write != Layout::kNone) StoreUnaligned(payload + layout_.last_write, clock);
  if (!spec_.accessor) return;
  const double decay = DecaySince(clock, payload);
  for (const size_t tally : {layout_.show, layout_.click})
    StoreUnaligned(payload + tally, LoadUnaligned<double>(payload + tally) * decay);
  std::byte* const decayed_at = payload + layout_.decayed_at;
  StoreUnaligned(decayed_at, std::max(clock, LoadUnaligned<int64_t>(decayed_at)));
}

void Accessor::GrantGrace(const Moment& moment, std::byte* payload) const {
  const int64_t clock = moment.counters.clock;
  if (spec_.accessor && Score(clock, payload) < spec_.accessor->delete_threshold)
    StoreUnaligned(payload + layout_.decayed_at, clock + moment.leniency.grace_periods);
}

bool Accessor::Admits(Key key, uint64_t step) const {
  const auto* chance = spec_.admission ? std::get_if<Probability>(&*spec_.admission) : nullptr;
  if (chance == nullptr) return true;
  const uint64_t bits = RandomBits(stored_seed_, Purpose::kAdmission, key, step);
  return static_cast<double>(bits >> 11) * 0x1p-53 < chance->p;
}

Dither Accessor::DitherOf(Key key, uint64_t writes, uint32_t first_column) const {
  if (spec_.dtype == DType::kFloat32) return {};
  return {RandomBits(stored_seed_, Purpose::kRounding, key, writes), first_column};
}

RowKind Accessor::Push(const Moment& moment, Key key, const float* gradient, Tallies tallies,
                       RowKind row_kind, std::byte* payload) const {
  const Counters& now = moment.counters;
  if (row_kind == RowKind::kAbsent) {
    if (!Admits(key, now.steps)) return row_kind;
    Clear(now.clock, payload);
    row_kind = RowKind::kWaiting;
  }
  Touch(now.clock, payload);
  if (spec_.accessor) {
    Increase(payload + layout_.show, tallies.show);
    Increase(payload + layout_.click, tallies.click);
  }
  if (const MinCount* least = MinCountOf(spec_)) {
    const double count = Increase(payload + layout_.count, tallies.count);
    if (row_kind == RowKind::kWaiting && count < static_cast<double>(least->n)) return row_kind;
  }

  const double show = spec_.accessor && spec_.accessor->show_scale ? tallies.show : 1;
  if (spec_.accessor) {
    embed_updater_.Push(moment.embed_step, payload + layout_.weights,
                        FloatsAt(payload, layout_.embed_state), gradient, show,
                        DitherOf(key, now.writes, 0));
    if (row_kind != RowKind::kFull && Score(now.clock, payload) < spec_.accessor->embedx_threshold)
      return RowKind::kShort;
  }
  if (row_kind != RowKind::kFull) {
    Extend(key, payload);
    // The gradient was computed while the embedding read as zeros, so it is not applied to the new
    // weights.
    if (spec_.accessor) return RowKind::kFull;
  }
  updater_.Push(moment.step, payload + extension_offset(), FloatsAt(payload, layout_.state),
                gradient + layout_.short_weights, show,
                DitherOf(key, now.writes, layout_.short_weights));
  return RowKind::kFull;
}

RowKind Accessor::Add(const Moment& moment, Key key, const float* delta, RowKind row_kind,
                      std::byte* payload) const {
  if (row_kind == RowKind::kAbsent) {
    row_kind = Start(key, moment.counters.clock, payload);
    GrantGrace(moment, payload);
  }
  Touch(moment.counters.clock, payload);
  // The delta is added to what a pull would have returned: the initializer's weights, or zeros for
  // a click-through row's embedding.
  if (row_kind != RowKind::kFull && !spec_.accessor) Extend(key, payload);
  if (row_kind != RowKind::kFull) updater_.ResetState(FloatsAt(payload, layout_.state));
  if (spec_.dtype == DType::kFloat32) {
    float* const weights = FloatsAt(payload, layout_.weights);
    AddTo(weights, delta, spec_.dim);
    Saturate({weights, spec_.dim});
    return RowKind::kFull;
  }
  Scratch weights(spec_.dim);
  Widen(spec_.dtype, payload + layout_.weights, weights);
  const float largest = LargestValue(spec_.dtype);
  NarrowSums(spec_.dtype, weights, delta, DitherOf(key, moment.counters.writes, 0), -largest,
             largest, payload + layout_.weights);
  return RowKind::kFull;
}

RowKind Accessor::Assign(const Moment& moment, Key key, std::span<const ColumnValue> values,
                         RowKind row_kind, std::byte* payload) const {
  const int64_t clock = moment.counters.clock;
  const bool has_weights = std::ranges::count(values, 0, &ColumnValue::column) != 0;
  bool full = has_weights || row_kind == RowKind::kFull || !spec_.accessor;
  bool has_tallies = false;
  for (const auto& [column, value] : values) {
    const Kind kind = layout_.sources[column].kind;
    if (kind == Kind::kExtended) full = LoadUnaligned<int64_t>(value) != 0;
    if (kind == Kind::kDecayed) has_tallies |= LoadUnaligned<double>(value) != 0;
  }
  if (row_kind == RowKind::kAbsent) Clear(clock, payload);
  Touch(clock, payload);
  if (has_weights) ResetState(RowKind::kFull, payload);
  if (!has_weights && full && row_kind != RowKind::kFull) Extend(key, payload);

  for (const auto& [column, value] : values) {
    const auto [kind, offset] = layout_.sources[column];
    if (kind == Kind::kNarrow) {
      Narrow(spec_.dtype, {reinterpret_cast<const float*>(value), spec_.dim}, payload + offset);
    } else if (kind == Kind::kAge) {
      StoreUnaligned(payload + offset, clock - LoadUnaligned<int64_t>(value));
    } else if (kind != Kind::kExtended) {
      std::memcpy(payload + offset, value, layout_.columns[column].row_bytes());
    }
  }
  // Assigning a nonzero show or click ends the row's grace, so its score counts from now on.
  if (has_tallies) StoreUnaligned(payload + layout_.decayed_at, clock);
  if (has_weights && !has_tallies) GrantGrace(moment, payload);
  if (full) return RowKind::kFull;
  std::memset(payload + extension_offset(), 0, layout_.payload_bytes - extension_offset());
  return RowKind::kShort;
}

void Accessor::Read(size_t column, int64_t clock, RowKind row_kind, const std::byte* payload,
                    std::byte* out) const {
  const std::byte* stored = payload + layout_.sources[column].offset;
  switch (layout_.sources[column].kind) {
    case Kind::kBytes:
      return CopyRow(out, stored, layout_.columns[column].row_bytes());
    case Kind::kNarrow:
      return Widen(spec_.dtype, stored, {reinterpret_cast<float*>(out), spec_.dim});
    case Kind::kDecayed:
      return StoreUnaligned(out, LoadUnaligned<double>(stored) * DecaySince(clock, payload));
    case Kind::kAge:
      return StoreUnaligned(out, PeriodsSince(clock, stored));
    case Kind::kExtended:
      return StoreUnaligned(out, int64_t{row_kind == RowKind::kFull});
  }
}

double Accessor::Score(int64_t clock, const std::byte* payload) const {
  const double decay = DecaySince(clock, payload);
  const double show = LoadUnaligned<double>(payload + layout_.show) * decay;
  const double click = LoadUnaligned<double>(payload + layout_.click) * decay;
  return (show - click) * spec_.accessor->nonclk_coeff + click * spec_.accessor->click_coeff;
}

bool Accessor::Expired(const Moment& moment, double min_norm, RowKind row_kind,
                       const std::byte* payload) const {
  const int64_t clock = moment.counters.clock;
  if (spec_.expiry && static_cast<uint64_t>(PeriodsSince(clock, payload + layout_.last_write)) >=
                          std::max(spec_.expiry->periods, moment.leniency.least_expired_age))
    return true;
  if (spec_.accessor && LoadUnaligned<int64_t>(payload + layout_.decayed_at) <= clock &&
      Score(clock, payload) < spec_.accessor->delete_threshold)
    return true;
  if (min_norm == 0 || row_kind == RowKind::kWaiting) return false;
  Scratch weights(row_kind == RowKind::kFull ? spec_.dim : layout_.short_weights);
  Widen(spec_.dtype, payload + layout_.weights, weights);
  double squares = 0;
  for (const double weight : weights) squares += weight * weight;
  return squares < min_norm * min_norm;
}

}  // namespace sparsekv
