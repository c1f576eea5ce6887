// Holds pushes that are applied later: a trainer's until it sends them, and all trainers' on a
// server until their sync step is complete.
#pragma once

#include <absl/functional/function_ref.h>

#include <map>

#include "base/status.h"
#include "engine/request/row_sums.h"
#include "sparsekv/operations.h"

namespace sparsekv {

// A push that owns its arrays.
struct HeldPush {
  std::string variable;
  std::optional<double> lr;
  Gradients gradients;
  bool distinct = false;  // No key repeats.

  static HeldPush Copy(const WriteOp& op);
  WriteOp op() const;
};

// An upper bound on the bytes that these pushes take in a write.
size_t BytesOfPushes(std::span<const WriteOp> ops);
std::vector<WriteOp> OpsOf(std::span<const HeldPush> pushes);

// Divides the gradients, but not the tallies, by the number of trainers. Then concatenates the
// trainers' pushes in order, into one push for each variable and learning rate. The store sums the
// repeated keys in that order, which gives the average.
std::vector<HeldPush> Average(std::vector<std::vector<HeldPush>> trainers);

// Sums each variable's pushes by key. A push with a new learning rate starts a new sum. Not
// thread-safe.
class PushBuffer {
 public:
  // The pushes must be valid. It adds all of them, or none if they would not fit in one write.
  Status Add(std::span<const WriteOp> ops);
  // Returns the sums, and empties the buffer.
  std::vector<HeldPush> Take();

  bool empty() const { return series_.empty(); }
  size_t bytes() const { return bytes_; }
  size_t PushesTo(std::string_view variable) const;

 private:
  // Consecutive pushes to one variable, with one learning rate and one width.
  struct Series {
    std::string variable;
    std::optional<double> lr;
    size_t row_bytes = 0;
    GradientSums sums;
  };
  struct Latest {
    size_t series = 0;  // The index in series_ of the variable's latest series.
    size_t pushes = 0;  // How many pushes the variable has had since the last Take.
  };

  // Calls `change`, which may grow or shrink the sums of `series`, and updates bytes_ to match.
  void Change(Series& series, absl::FunctionRef<void()> change);

  std::vector<Series> series_;
  std::map<std::string, Latest, std::less<>> latest_;
  size_t bytes_ = 0;
};

}  // namespace sparsekv
