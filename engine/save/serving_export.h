// Converts one variable's rows for a save with weights_only: drops the optimizer's state, and the
// rows that score below min_score.
#pragma once

#include "accessor/row_converter.h"
#include "engine/variable/catalog.h"

namespace sparsekv {

class ServingExport {
 public:
  // Rows are scored at the variable's current clock. The variable must outlive the export.
  ServingExport(const Variable& variable, std::optional<double> min_score,
                std::optional<DType> dtype);
  ServingExport(const ServingExport&) = delete;
  ServingExport& operator=(const ServingExport&) = delete;

  const Accessor& accessor() const { return served_; }
  bool filters() const { return min_score_.has_value(); }
  // Two exports with equal settings give the same result for an unchanged row, so one can be an
  // increment of the other.
  std::string Settings() const;

  // Converts rows [begin, end). A row that scores too low is skipped, and its key added to
  // `left_out`.
  Records Convert(const Records& rows, size_t begin, size_t end, std::vector<Key>& left_out) const;

 private:
  const Accessor& source_;
  const int64_t clock_;
  const std::optional<double> min_score_;
  const Accessor served_;
  const RowConverter converter_;
};

}  // namespace sparsekv
