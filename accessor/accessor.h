// What a row's bytes mean.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "accessor/rule.h"
#include "base/status.h"
#include "sparsekv/spec.h"

namespace sparsekv {

// Where a column lies in a row's payload.
struct ColumnPlace {
  size_t offset = 0;
  size_t bytes = 0;
};

// An error lists the columns that there are.
StatusOr<ColumnPlace> FindColumn(std::span<const Column> columns, std::string_view name);

// The seed that a new variable stores, so that two variables of one spec start differently.
uint64_t StoredSeed(const VariableSpec& spec, std::string_view name);

// Immutable. A row's payload is its columns, end to end.
class Accessor {
 public:
  // `spec` must be valid.
  Accessor(const VariableSpec& spec, uint64_t stored_seed);

  const VariableSpec& spec() const { return spec_; }
  uint64_t stored_seed() const { return stored_seed_; }
  std::span<const Column> columns() const { return columns_; }
  size_t payload_bytes() const { return (spec_.dim + first_state_.size()) * sizeof(float); }
  const Rule& rule() const { return rule_; }

  // Gives a payload the first value of the row `key`.
  void Initialize(Key key, std::byte* payload) const;
  void ResetState(std::byte* payload) const;

 private:
  VariableSpec spec_;
  uint64_t stored_seed_;
  Rule rule_;
  std::vector<Column> columns_;
  std::vector<float> first_state_;
};

}  // namespace sparsekv
