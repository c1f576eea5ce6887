#include "accessor/accessor.h"

#include <algorithm>

#include "accessor/initializer.h"
#include "base/hash.h"

namespace sparsekv {

StatusOr<ColumnPlace> FindColumn(std::span<const Column> columns, std::string_view name) {
  size_t offset = 0;
  for (const Column& column : columns) {
    if (column.name == name) return ColumnPlace{offset, column.row_bytes()};
    offset += column.row_bytes();
  }
  std::string known;
  for (const Column& column : columns) known += (known.empty() ? "" : ", ") + column.name;
  return InvalidArgument("no column \"{}\"; there are: {}", name, known);
}

uint64_t StoredSeed(const VariableSpec& spec, std::string_view name) {
  return HashBytes(AsBytes(name), spec.seed);
}

Accessor::Accessor(const VariableSpec& spec, uint64_t stored_seed)
    : spec_(spec), stored_seed_(stored_seed), rule_(RuleOf(spec)), columns_(ColumnsOf(spec)) {
  for (const StateColumn& state : rule_.state) {
    first_state_.insert(first_state_.end(), state.width, state.first_value);
  }
}

void Accessor::Initialize(Key key, std::byte* payload) const {
  FirstWeights(spec_.initializer, stored_seed_, key,
               {reinterpret_cast<float*>(payload), spec_.dim});
  ResetState(payload);
}

void Accessor::ResetState(std::byte* payload) const {
  std::copy(first_state_.begin(), first_state_.end(),
            reinterpret_cast<float*>(payload) + spec_.dim);
}

}  // namespace sparsekv
