// Sums the values that a push or an add gives for the same key. Clients, trainers and servers all
// sum here, in order of appearance, so they get the same bits.
#pragma once

#include "sparsekv/operations.h"
#include "table/key_batch.h"

namespace sparsekv {

// The largest count, show or click in a push. Sums stop there too, since they may be sent on.
inline constexpr double kMaxTally = 1e18;

// The op's column of that name, or null.
const ColumnIn* FindGiven(const WriteOp& op, std::string_view name);

// `rows` has `dim` values for each of the keys from which `batch` was made, and the batch has
// merged its repeats. Points `sums[i]` at the sum for entry i. A key that appears once is not
// copied: its sum is its own row. Returns the other keys' sums, which live in `storage`.
std::span<const float> SumRows(const KeyBatch& batch, std::span<const float> rows, size_t dim,
                               const std::byte** sums, Buffer<float>& storage);

// For each entry of the batch, the sum of the push's column kCount, kShow or kClick. A push that
// lacks the column counts as having the default: a count of 1, as many shows, and no click.
std::vector<double> SumTally(const KeyBatch& batch, const WriteOp& push, std::string_view name);

// A copy of the keys and columns of one or more pushes, whose columns must fit their keys.
struct Gradients {
  std::vector<Key> keys;
  std::vector<float> rows;
  // One for each key. The last two are both empty unless a push has carried either.
  std::vector<double> counts;
  std::vector<double> shows;
  std::vector<double> clicks;

  // The push with each key once, in order of first appearance.
  static Gradients Sum(const WriteOp& push);
  // Adds the push's keys at the end, without summing.
  void Append(const WriteOp& push);
  // A push that points into these arrays, and names no variable.
  WriteOp AsPush() const;
};

// Sums a series of pushes by key, with the same result as one push of them all. It sums whenever
// its keys have doubled, so the work stays proportional to the number of keys added.
class GradientSums {
 public:
  // All pushes must have rows of one width.
  void Add(const WriteOp& push);
  void SumNow();
  Gradients Release() &&;

  // The keys held. Those added since the last sum may repeat.
  size_t size() const { return held_.keys.size(); }

 private:
  Gradients held_;
  size_t summed_keys_ = 0;  // How many of the first keys are known to be distinct.
};

}  // namespace sparsekv
