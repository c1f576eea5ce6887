// Converts rows from one spec to another of the same dim.
#pragma once

#include "accessor/accessor.h"

namespace sparsekv {

// Whether changing the spec leaves every row's bytes as they are, so that none needs converting.
bool KeepsRows(const VariableSpec& from, const VariableSpec& to);

// The spec of a serving export. Rows and missing keys read as they do under `spec`, but there are
// no tallies and no optimizer state. With `dtype`, a sparse variable's weights are rounded to that.
VariableSpec ServingSpec(const VariableSpec& spec, std::optional<DType> dtype);

// Immutable. `to` must outlive it.
class RowConverter {
 public:
  // kAllThatFits also keeps the tallies and stamps that both specs have, and the state of each
  // optimizer whose type is unchanged.
  enum class Keep : uint8_t { kWeightsOnly, kAllThatFits };

  // Fields that are not kept get the values of a new row at `clock`.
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
