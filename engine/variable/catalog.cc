#include "engine/variable/catalog.h"

namespace sparsekv {

VariablePtr NewVariable(Tiers& tiers, std::string_view name, const VariableSpec& spec,
                        uint64_t stored_seed) {
  auto variable = std::make_shared<Variable>(name, spec, stored_seed);
  variable->table = tiers.NewTable(variable->record_sizes());
  return variable;
}

VariablePtr Catalog::Find(std::string_view name) const {
  const ReaderLock lock(mutex_);
  const auto found = variables_.find(name);
  return found == variables_.end() ? nullptr : found->second;
}

StatusOr<VariablePtr> Catalog::Get(std::string_view name) const {
  if (VariablePtr variable = Find(name)) return variable;
  const ReaderLock lock(mutex_);
  return NoSuchVariable(name, variables_);
}

std::vector<VariablePtr> Catalog::All() const {
  const ReaderLock lock(mutex_);
  std::vector<VariablePtr> all;
  all.reserve(variables_.size());
  for (const auto& [name, variable] : variables_) all.push_back(variable);
  return all;
}

size_t Catalog::size() const {
  const ReaderLock lock(mutex_);
  return variables_.size();
}

Status Catalog::CheckRoomFor(size_t more) const {
  const ReaderLock lock(mutex_);
  if (variables_.size() + more <= kMaxVariables) return OkStatus();
  return ResourceExhausted("a store may have {} variables at most", kMaxVariables);
}

VariablePtr Catalog::Put(VariablePtr variable) {
  variable->table->MarkComplete();
  const WriterLock lock(mutex_);
  variable->stamp = ++stamp_;
  variables_[variable->name].swap(variable);
  if (variable) variable->retired = true;
  return variable;
}

VariablePtr Catalog::Remove(std::string_view name) {
  const WriterLock lock(mutex_);
  VariablePtr variable = std::move(variables_.extract(variables_.find(name)).mapped());
  variable->retired = true;
  last_removal_ = ++stamp_;
  return variable;
}

Status Catalog::CheckUnchanged(std::optional<std::string_view> name, uint64_t since) const {
  if (since >= stamp_) return OkStatus();
  if (!name || since < outdated_before_) return Stale("the catalog changed during the call");
  const ReaderLock lock(mutex_);
  const auto found = variables_.find(*name);
  if ((found == variables_.end() ? last_removal_ : found->second->stamp.load()) <= since)
    return OkStatus();
  return Stale("variable \"{}\" was created, dropped, configured or loaded during the call", *name);
}

}  // namespace sparsekv
