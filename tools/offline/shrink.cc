// `sparsekv shrink`, which advances the expiry clocks and drops stale rows.
#include <algorithm>

#include "base/sizes.h"
#include "engine/request/requests.h"
#include "tools/offline/commands.h"

namespace sparsekv {

Status ShrinkStore(const ShrinkArguments& arguments) {
  if (arguments.store.IsSave())
    return InvalidArgument("{} is a save, which a shrink cannot change", arguments.store.location);
  ASSIGN_OR_RETURN(const auto store, OpenStore(arguments.store, IfMissing::kFail));
  // Check every name and clock before the first shrink, so that a mistake changes no variable.
  for (const std::string& name : arguments.variables) RETURN_IF_ERROR(store->Sparse(name).status());
  ASSIGN_OR_RETURN(const StoreStats stats, store->Stats());
  std::vector<VariableStats> wanted = stats.variables;
  std::erase_if(wanted, [&](const VariableStats& variable) {
    return arguments.variables.empty()
               ? variable.spec.shape.has_value()
               : std::ranges::count(arguments.variables, variable.name) == 0;
  });
  for (const VariableStats& variable : wanted) {
    if (!variable.clock_is_set) continue;
    const uint64_t periods = variable.spec.expiry.value_or(Idle{0}).periods;
    RETURN_IF_ERROR(
        InVariable(CheckClockJump(variable.clock, periods, arguments.options), variable.name));
  }
  for (const VariableStats& variable : wanted) {
    ASSIGN_OR_RETURN(const uint64_t dropped, store->Shrink(variable.name, arguments.options));
    fmt::print("{}: dropped {} of {} rows\n", variable.name, FormatCount(dropped),
               FormatCount(variable.rows));
  }
  return store->Close();
}

}  // namespace sparsekv
