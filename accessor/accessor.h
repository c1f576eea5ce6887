// What a row's bytes mean, and what each kind of write does to them.
#pragma once

#include "accessor/layout.h"
#include "accessor/updater.h"

namespace sparsekv {

// The seed that a new variable stores, so that two variables of one spec start differently.
uint64_t StoredSeed(const VariableSpec& spec, std::string_view name);

// The largest expiry clock. It is small enough that adding or subtracting an age cannot overflow.
inline constexpr int64_t kMaxClock = int64_t{1} << 61;

// A variable's counts of writes, and its expiry clock.
struct Counters {
  uint64_t steps = 0;   // Optimizer steps: one for each push.
  uint64_t writes = 0;  // Pushes and adds that round at random. It seeds the rounding.
  int64_t clock = 0;    // The expiry clock, in periods. Rows are stamped with this value.
  // Users see clock_origin + clock. The first shrink that passes `now` moves the origin and leaves
  // `clock` alone, so that a jump to, say, today's date does not age every row.
  int64_t clock_origin = 0;
  // Whether any shrink has passed `now`.
  bool clock_is_set = false;

  int64_t users_clock() const { return clock_origin + clock; }
  // A copy that keeps the clock, and resets the counts of steps and writes.
  Counters OnlyClock() const { return {0, 0, clock, clock_origin, clock_is_set}; }
};

// Exceptions that keep a shrink from dropping rows that the spec alone would expire.
struct Leniency {
  // No younger row expires. Rows written in the period that has just ended have the age 1.
  uint64_t least_expired_age = 2;
  // How long a row whose weights were assigned or loaded has to earn a click-through score.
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

// The tallies that this spec's rows keep: count for MinCount admission, and show and click for a
// click-through accessor.
std::span<const TallyColumn> TalliesOf(const VariableSpec& spec);

struct ColumnValue {
  size_t column = 0;
  const std::byte* value = nullptr;
};

// Reads and changes the payloads of one variable's rows. Immutable. Every `payload` argument must
// have room for a full row.
class Accessor {
 public:
  // The values that all rows of one write share.
  struct Moment {
    Counters counters;  // They already include this write.
    Updater::Step step;
    // For the first weight of a click-through row.
    Updater::Step embed_step;
    Leniency leniency;
  };

  // `spec` must be valid.
  Accessor(const VariableSpec& spec, uint64_t stored_seed);

  const VariableSpec& spec() const { return spec_; }
  uint64_t stored_seed() const { return stored_seed_; }
  const Layout& layout() const { return layout_; }
  std::span<const Column> columns() const { return layout_.columns; }
  // Whether a push needs only Start, for a new row, and then kernel(). If so, callers may skip Push
  // and run the kernel on many rows at once.
  bool bare() const { return layout_.weights == 0 && !spec_.admission && updater_.bare(); }
  Kernel kernel() const { return updater_.rule().kernel; }

  // `lr`, if given, replaces the optimizer's learning rate.
  Moment MomentOfPush(Counters counters, std::optional<double> lr) const;

  // Writes a new row's first value, which is also what a missing key reads as.
  RowKind Start(Key key, int64_t clock, std::byte* payload) const;
  // Writes an empty short row: zero tallies and weights, stamped with `clock`.
  void Clear(int64_t clock, std::byte* payload) const;
  void ResetState(RowKind row_kind, std::byte* payload) const;

  // Each takes the row's kind, and returns its new kind. Only Push may leave a key absent.
  RowKind Push(const Moment& moment, Key key, const float* gradient, Tallies tallies,
               RowKind row_kind, std::byte* payload) const;
  RowKind Add(const Moment& moment, Key key, const float* delta, RowKind row_kind,
              std::byte* payload) const;
  RowKind Assign(const Moment& moment, Key key, std::span<const ColumnValue> values,
                 RowKind row_kind, std::byte* payload) const;

  // Copies one column to `out`. Only the weights and their optimizer state need the whole payload;
  // other columns read just its first layout().weights bytes.
  void Read(size_t column, int64_t clock, RowKind row_kind, const std::byte* payload,
            std::byte* out) const;

  // The row's click-through score. The variable must have a click-through accessor.
  double Score(int64_t clock, const std::byte* payload) const;
  // If the row's score is so low that a shrink would drop it, protects it for the grace periods.
  void GrantGrace(const Moment& moment, std::byte* payload) const;
  // Whether a shrink at this moment drops the row.
  bool Expired(const Moment& moment, double min_norm, RowKind row_kind,
               const std::byte* payload) const;

 private:
  bool Admits(Key key, uint64_t step) const;
  // Makes a short row full: initializes the weights that it lacks, and their optimizer state.
  void Extend(Key key, std::byte* payload) const;
  // Stamps the row as written at `clock`, and applies the decay that its show and click are due.
  void Touch(int64_t clock, std::byte* payload) const;
  double DecaySince(int64_t clock, const std::byte* payload) const;
  Dither DitherOf(Key key, uint64_t writes, uint32_t first_column) const;
  // The offset of the first weight that a short row lacks.
  size_t extension_offset() const {
    return layout_.weights + layout_.short_weights * SizeOf(spec_.dtype);
  }

  VariableSpec spec_;
  uint64_t stored_seed_;
  Layout layout_;
  Updater updater_;
  Updater embed_updater_;  // Unused without a click-through accessor.
};

}  // namespace sparsekv
