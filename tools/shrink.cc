#include "base/sizes.h"
#include "tools/commands.h"

namespace sparsekv {

Status ShrinkStore(const ShrinkArguments& arguments) {
  if (arguments.store.IsSave())
    return InvalidArgument("{} is a save, which a shrink cannot change", arguments.store.location);
  ASSIGN_OR_RETURN(const auto store, OpenStore(arguments.store, IfMissing::kFail));
  // A wrong name must not leave some clocks advanced.
  for (const std::string& name : arguments.variables) RETURN_IF_ERROR(store->Sparse(name).status());
  ASSIGN_OR_RETURN(const StoreStats stats, store->Stats());
  for (const VariableStats& variable : stats.variables) {
    const bool wanted = arguments.variables.empty()
                            ? !variable.spec.shape
                            : std::ranges::count(arguments.variables, variable.name) != 0;
    if (!wanted) continue;
    ASSIGN_OR_RETURN(const uint64_t dropped, store->Shrink(variable.name, arguments.options));
    fmt::print("{}: dropped {} of {} rows\n", variable.name, FormatCount(dropped),
               FormatCount(variable.rows));
  }
  return store->Close();
}

}  // namespace sparsekv
