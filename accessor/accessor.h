// What a row's bytes mean, and what each kind of write does to them.
#pragma once

#include "accessor/layout.h"
#include "accessor/updater.h"

namespace sparsekv {

// The seed that a new variable stores, so that two variables of one spec start differently.
uint64_t StoredSeed(const VariableSpec& spec, std::string_view name);

// Far enough from overflow that an age can be taken from a clock.
inline constexpr int64_t kMaxClock = int64_t{1} << 61;

// How far a variable has come.
struct Counters {
  uint64_t steps = 0;   // Pushes.
  uint64_t writes = 0;  // Pushes and adds, if they round at random.
  int64_t clock = 0;    // Of expiry, as rows are stamped with it.
  // The first `now` of a shrink sets this and leaves `clock` alone, so that no row gets older.
  int64_t clock_origin = 0;
  bool clock_is_set = false;

  int64_t users_clock() const { return clock_origin + clock; }
  // For a variable that starts afresh in all but its clock.
  Counters OnlyClock() const { return {0, 0, clock, clock_origin, clock_is_set}; }
};

// What a shrink spares that the spec alone would have it drop.
struct Leniency {
  // Rows written in the period that has just ended have the age 1, and stay.
  uint64_t least_expired_age = 2;
  // For rows whose weights were given, and not trained, to earn a click-through score.
  int64_t grace_periods = kScoreGracePeriods;
};

// What a push brings for one key, beside its gradient.
struct Tallies {
  double count = 1;
  double show = 1;
  double click = 0;
};

struct TallyColumn {
  std::string_view name;
  double Tallies::* member;
};

// Those that the variable's rows keep.
std::span<const TallyColumn> TalliesOf(const VariableSpec& spec);

struct ColumnValue {
  size_t column = 0;
  const std::byte* value = nullptr;
};

// Immutable. Every payload here has room for a full row.
class Accessor {
 public:
  // What is the same for every row of one write.
  struct Moment {
    Counters counters;  // With this write.
    Updater::Step step;
    Updater::Step embed_step;
    Leniency leniency;
  };

  // `spec` must be valid.
  Accessor(const VariableSpec& spec, uint64_t stored_seed);

  const VariableSpec& spec() const { return spec_; }
  uint64_t stored_seed() const { return stored_seed_; }
  const Layout& layout() const { return layout_; }
  std::span<const Column> columns() const { return layout_.columns; }
  // Whether a push is no more than Start for a new row, and then the kernel.
  bool bare() const { return layout_.weights == 0 && !spec_.admission && updater_.bare(); }
  Kernel kernel() const { return updater_.rule().kernel; }

  // `lr` replaces the optimizer's rate.
  Moment MomentOfPush(Counters counters, std::optional<double> lr) const;

  // The row of a key that has just been admitted, which is also what a missing key reads as.
  RowKind Start(Key key, int64_t clock, std::byte* payload) const;
  // A short row with nothing in it.
  void Clear(int64_t clock, std::byte* payload) const;
  void ResetState(RowKind row_kind, std::byte* payload) const;

  // Each takes the row's form, and returns its new one. Only a push may leave a key absent.
  RowKind Push(const Moment& moment, Key key, const float* gradient, Tallies tallies,
               RowKind row_kind, std::byte* payload) const;
  RowKind Add(const Moment& moment, Key key, const float* delta, RowKind row_kind,
              std::byte* payload) const;
  RowKind Assign(const Moment& moment, Key key, std::span<const ColumnValue> values,
                 RowKind row_kind, std::byte* payload) const;

  // But for the weights and their state, it reads no further than layout().weights.
  void Read(size_t column, int64_t clock, RowKind row_kind, const std::byte* payload,
            std::byte* out) const;

  // For a variable with a click-through accessor.
  double Score(int64_t clock, const std::byte* payload) const;
  // If the row scores too little to outlive a shrink, spares it for some periods.
  void GrantGrace(const Moment& moment, std::byte* payload) const;
  // Whether a shrink at this moment drops the row.
  bool Expired(const Moment& moment, double min_norm, RowKind row_kind,
               const std::byte* payload) const;

 private:
  bool Admits(Key key, uint64_t step) const;
  // Gives a short row the first value of the rest of its weights.
  void Extend(Key key, std::byte* payload) const;
  void Touch(int64_t clock, std::byte* payload) const;
  double DecaySince(int64_t clock, const std::byte* payload) const;
  Dither DitherOf(Key key, uint64_t writes, uint32_t first_column) const;
  size_t rest_offset() const {
    return layout_.weights + layout_.short_weights * SizeOf(spec_.dtype);
  }

  VariableSpec spec_;
  uint64_t stored_seed_;
  Layout layout_;
  Updater updater_;
  Updater embed_updater_;  // Unused without a click-through accessor.
};

}  // namespace sparsekv
