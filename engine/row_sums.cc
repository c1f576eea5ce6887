#include "engine/row_sums.h"

#include "accessor/vectors.h"

namespace sparsekv {

void RowSums::Add(std::span<const Key> keys, std::span<const float> rows) {
  if (keys_.empty()) {
    places_.reserve(keys.size());
    rows_.reserve(rows.size());
  }
  const float* row = rows.data();
  for (const Key key : keys) {
    const auto [place, added] = places_.try_emplace(key, keys_.size());
    if (added) {
      keys_.push_back(key);
      rows_.insert(rows_.end(), row, row + dim_);
    } else {
      AddTo(&rows_[place->second * dim_], row, dim_);
    }
    row += dim_;
  }
}

}  // namespace sparsekv
