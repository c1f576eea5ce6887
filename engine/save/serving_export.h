// What a save for serving makes of one variable's rows.
#pragma once

#include "accessor/row_converter.h"
#include "engine/variable/catalog.h"

namespace sparsekv {

class ServingExport {
 public:
  // Scores are as of the variable's clock now. The variable must outlive the export.
  ServingExport(const Variable& variable, std::optional<double> min_score);
  ServingExport(const ServingExport&) = delete;
  ServingExport& operator=(const ServingExport&) = delete;

  const Accessor& accessor() const { return served_; }
  bool filters() const { return min_score_.has_value(); }
  // Equal for two exports if they treat an unchanged row alike.
  std::string Settings() const;

  // Takes the rows [begin, end), and adds the keys of those that score too low to `left_out`.
  Records Convert(const Records& rows, size_t begin, size_t end, std::vector<Key>& left_out) const;

 private:
  const Accessor& source_;
  const int64_t clock_;
  const std::optional<double> min_score_;
  const Accessor served_;
  const RowConverter converter_;
};

}  // namespace sparsekv
