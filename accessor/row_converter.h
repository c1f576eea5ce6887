// Carries rows from one spec to another of the same width.
#pragma once

#include "accessor/accessor.h"

namespace sparsekv {

// Whether going from one spec to the other leaves every row as it is.
bool KeepsRows(const VariableSpec& from, const VariableSpec& to);

// The spec of a serving export: rows and missing keys read as they did, and nothing else is kept.
VariableSpec ServingSpec(const VariableSpec& spec);

// Immutable. `to` must outlive it.
class RowConverter {
 public:
  // Beside the weights: nothing, or the counters and the state of each rule that stays the same.
  enum class Keep : uint8_t { kWeightsOnly, kAllThatFits };

  // What is not kept starts afresh at `clock`.
  RowConverter(const VariableSpec& from, const Accessor& to, Keep keep, int64_t clock,
               Leniency leniency = {});

  // Both payloads have room for a full row. A waiting key whose count is not kept becomes absent.
  RowKind Convert(RowKind row_kind, const std::byte* from, std::byte* to) const;

 private:
  struct Copy {
    size_t from;
    size_t to;
    size_t bytes;
  };

  const Accessor& to_;
  const Keep keep_;
  const Accessor::Moment moment_;
  const DType from_dtype_;
  size_t from_weights_ = 0;
  bool keeps_count_ = false;
  std::vector<Copy> copies_;
};

}  // namespace sparsekv
