#include "engine/variable/catalog.h"

#include "base/threads.h"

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

Status Catalog::CheckRoomFor(size_t more) const {
  const ReaderLock lock(mutex_);
  if (variables_.size() + more <= kMaxVariables) return OkStatus();
  return ResourceExhausted("a store may have {} variables at most", kMaxVariables);
}

VariablePtr Catalog::Put(VariablePtr variable) {
  const WriterLock lock(mutex_);
  variables_[variable->name].swap(variable);
  if (variable) variable->retired = true;
  return variable;
}

VariablePtr Catalog::Remove(std::string_view name) {
  const WriterLock lock(mutex_);
  VariablePtr variable = std::move(variables_.extract(variables_.find(name)).mapped());
  variable->retired = true;
  return variable;
}

void Catalog::Thaw(Variable& variable) {
  const WriterLock lock(mutex_);
  variable.frozen = false;
  thawed_.notify_all();
}

Status Catalog::WaitUntilThawed(const Variable& variable) const {
  if (!variable.frozen) return OkStatus();
  ReaderLock lock(mutex_);
  if (thawed_.wait_for(lock, kLongestWait, [&] { return !variable.frozen; })) return OkStatus();
  return Unavailable("variable \"{}\" is being rewritten for a new spec", variable.name);
}

}  // namespace sparsekv
