// One variable's part of a training step: its distinct keys, and which of them each lookup uses.
// StepPlan and the Python package are built on it.
#pragma once

#include <atomic>

#include "accessor/pooling.h"
#include "engine/request/key_notes.h"
#include "sparsekv/step_plan.h"

namespace sparsekv {

// A variable's gradients, ready to be pushed.
struct PlannedPush {
  WriteOp op(std::optional<double> lr) const;

  std::shared_ptr<const VariablePlan> plan;
  std::span<const float> rows;     // One for each of the plan's keys.
  std::shared_ptr<float[]> owner;  // Of `rows`. Null if they are the caller's.
  // One for each key, or none if all have their default.
  std::vector<double> counts;
  std::vector<double> shows;
  std::vector<double> clicks;
};

// Thread-safe. It has its own copies of the lookups' keys, bounds and weights.
class VariablePlan : public std::enable_shared_from_this<VariablePlan> {
 public:
  using Lookup = StepPlan::Lookup;
  using Gradient = StepPlan::Gradient;

  // Fills all outputs with one read. Each element of `lookups` has one or more lookups of one
  // variable, and gets a plan.
  static StatusOr<std::vector<std::shared_ptr<VariablePlan>>> Pull(
      Store& store, std::span<const std::vector<Lookup>> lookups, bool will_push);

  // A push that is sent at once may point into the caller's gradients.
  enum class Sent : uint8_t { kAtOnce, kLater };
  // Takes a gradient for each lookup. A key's gradients are added in the order of the lookups, and
  // then of its appearances.
  StatusOr<PlannedPush> Sum(std::span<const Gradient> gradients, Sent sent);

  const std::string& variable() const { return variable_; }
  size_t dim() const { return dim_; }
  // In order of first appearance, which does not depend on the store. They are distinct, unless
  // merging is left to the store.
  std::span<const Key> keys() const { return keys_; }
  const KeyNotes& notes() const { return notes_; }

 private:
  // What is kept of one lookup.
  struct Use {
    size_t first = 0;  // The index of its first key, among those of all lookups.
    size_t keys = 0;
    std::vector<int64_t> bounds;
    std::vector<float> weights;
    bool mean = false;

    size_t outputs() const { return bounds.empty() ? keys : bounds.size() - 1; }
  };

  Status Start(std::span<const Lookup> lookups, size_t dim, bool store_is_here);
  void MergeRepeats(std::span<const Lookup> lookups, size_t total);
  Status CheckFits(const Use& use, size_t floats, size_t stride) const;
  Status CheckGradients(std::span<const Gradient> gradients) const;
  Bags BagsOf(const Use& use) const { return {use.bounds, use.weights, dim_, use.mean}; }
  std::span<const uint32_t> RowsOf(const Use& use) const {
    return row_of_.span().subspan(use.first, use.keys);
  }
  // Returns nothing if no gradient has this tally. For those that lack it, a key's is `fallback`.
  std::vector<double> SumTally(std::span<const Gradient> gradients,
                               std::span<const double> Gradient::* tally, double fallback) const;

  std::string variable_;
  size_t dim_ = 0;
  std::vector<Use> uses_;
  Buffer<Key> key_memory_;
  std::span<const Key> keys_;
  Buffer<uint32_t> row_of_;  // For each key of each lookup, its index in keys_.
  KeyNotes notes_;
  // Has the distinct keys' rows during Pull. The first Sum then takes it over, since it has the
  // right size and is in the CPU's cache.
  std::shared_ptr<float[]> rows_;
  std::atomic<bool> rows_taken_ = false;
};

}  // namespace sparsekv
