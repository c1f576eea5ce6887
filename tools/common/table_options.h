// The settings of a sparse variable that flags can give.
#pragma once

#include "base/status.h"
#include "sparsekv/spec.h"

namespace sparsekv {

struct TableOptions {
  // These three are NAME[,SETTING=VALUE...], or empty.
  std::string optimizer;
  std::string accessor;
  std::string embed_optimizer;

  std::optional<double> lr;
  std::optional<double> weight_decay;
  std::optional<std::pair<double, double>> weight_bounds;
  std::optional<DType> dtype;
  std::optional<uint64_t> min_count;
  std::optional<double> admit_probability;
  std::optional<uint64_t> expire_after;

  // Returns `base`, with every option that is set here replacing its own.
  StatusOr<VariableSpec> ApplyTo(const VariableSpec& base) const;
  bool operator==(const TableOptions&) const = default;
};

}  // namespace sparsekv
