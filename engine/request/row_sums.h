// Sums the values that a push or an add gives for the same key. Clients, trainers and servers all
// use this code, which adds in order of appearance, so their sums are bit-identical.
#pragma once

#include <algorithm>
#include <cmath>

#include "engine/request/key_notes.h"
#include "table/key_batch.h"

namespace sparsekv {

// The largest count, show or click that a push may carry. Sums are capped at it, so that a summed
// push is still valid when it is sent on to a server.
inline constexpr double kMaxTally = 1e18;

inline void AddTally(double& sum, double tally) {
  const auto valid = [](double value) { return value >= 0 && value <= kMaxTally; };
  // An invalid tally must not vanish into a valid sum, since the push may not be checked yet.
  sum = valid(sum) && valid(tally) ? std::min(sum + tally, kMaxTally) : NAN;
}

// The op's column of that name, or null.
const ColumnIn* FindGiven(const WriteOp& op, std::string_view name);

// Sums the rows of repeated keys. `rows` has `dim` values for each key that `batch` was made from,
// and MergeRepeats must have run. Points `sums[i]` at the sum for entry i: into `rows` for a key
// that appears once, and otherwise into `storage`. Returns the part of `storage` in use.
std::span<const float> SumRows(const KeyBatch& batch, std::span<const float> rows, size_t dim,
                               const std::byte** sums, Buffer<float>& storage);

// For each entry of the batch, the sum of the tally `name`: kCount, kShow or kClick. If the push
// lacks that column, a count is 1, a show equals the count, and a click is 0.
std::vector<double> SumTally(const KeyBatch& batch, const WriteOp& push, std::string_view name);

// A copy of the keys and columns of one or more pushes. The caller checks that each push's columns
// have the right size for its keys.
struct Gradients {
  std::vector<Key> keys;
  std::vector<float> rows;
  // One value for each key. `shows` and `clicks` stay empty until a push carries either of them.
  std::vector<double> counts;
  std::vector<double> shows;
  std::vector<double> clicks;

  // Adds the push's keys at the end, without summing.
  void Append(const WriteOp& push);
  // A push that points into these arrays, and names no variable.
  WriteOp AsPush() const;
};

// Sums a series of pushes by key, with the same result as one push of them all. Keys stay in order
// of first appearance.
class GradientSums {
 public:
  // All pushes must have rows of one width.
  void Add(const WriteOp& push);
  void SumNow();
  Gradients Release() &&;

  // The keys held. Until SumNow, a fifth of them may be repeats.
  size_t size() const { return sums_.keys.size() + waiting_.keys.size(); }

 private:
  void Merge(const WriteOp& push);

  Gradients sums_;
  // Merge hashes the keys of sums_ again, so small pushes wait here until they are worth that.
  Gradients waiting_;
};

}  // namespace sparsekv
