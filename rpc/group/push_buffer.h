// Pushes that are kept to be applied later, together.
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

  static HeldPush Copy(const WriteOp& op);
  WriteOp op() const;
};

size_t BytesOfPushes(std::span<const WriteOp> ops);
std::vector<WriteOp> OpsOf(std::span<const HeldPush> pushes);

// One push for each variable and rate, of every trainer's gradients in turn, divided by the number
// of trainers. Counts are not divided. The store sums repeated keys in that order.
std::vector<HeldPush> Average(std::vector<std::vector<HeldPush>> trainers);

// Sums each variable's pushes by key, until their rate changes. Not thread-safe.
class PushBuffer {
 public:
  // The pushes must be valid. It takes all or none.
  Status Add(std::span<const WriteOp> ops);
  std::vector<HeldPush> Take();

  bool empty() const { return runs_.empty(); }
  size_t bytes() const { return bytes_; }
  size_t PushesTo(std::string_view variable) const;

 private:
  struct Run {
    std::string variable;
    std::optional<double> lr;
    size_t row_bytes = 0;
    GradientSums sums;
  };
  struct Latest {
    size_t run = 0;
    size_t pushes = 0;
  };

  // Runs `change`, and keeps bytes_ in line with what it does to the run's sums.
  void Change(Run& run, absl::FunctionRef<void()> change);

  std::vector<Run> runs_;
  std::map<std::string, Latest, std::less<>> latest_;
  size_t bytes_ = 0;
};

}  // namespace sparsekv
