// Binds the replacing of all of a variable's rows at once, which loading a PyTorch state needs.
#include "base/scratch_directory.h"
#include "formats/variable_draft.h"
#include "python/bindings.h"

namespace sparsekv::python {
namespace {

// Steps, rounded writes, the clock, whether the clock is set, and the stored seed.
using CounterFields = std::tuple<uint64_t, uint64_t, int64_t, bool, uint64_t>;
// Keys, their columns, and whether the keys only wait for admission.
using Batch = std::tuple<Array<const int64_t>, ColumnsIn, bool>;

CounterFields ReadCounters(const StoreHandle& self, const std::string& name) {
  const StoreStats stats = self.With([&](Store& store) { return store.Stats(name); });
  const VariableStats& variable = stats.variables.at(0);
  return {variable.steps, variable.rounded_writes, variable.clock, variable.clock_is_set,
          variable.stored_seed};
}

// The batches may read the variable, which does not change until the last has been taken.
void ReplaceRows(const StoreHandle& self, const std::string& name, const CounterFields& fields,
                 const nb::iterable& batches) {
  const StoreStats stats = self.With([&](Store& store) { return store.Stats(name); });
  SavedVariable variable{.spec = stats.variables.at(0).spec};
  Counters& counters = variable.counters;
  std::tie(counters.steps, counters.writes, counters.clock, counters.clock_is_set,
           variable.stored_seed) = fields;
  const auto scratch = Call([] { return ScratchDirectory::In({}); });
  const auto directory =
      Call([&] { return SaveDirectory::Resolve(Files(), std::nullopt, scratch->path() / "save"); });
  const auto draft =
      Call([&] { return VariableDraft::Begin(directory, name, variable, stats.servers); });
  for (const nb::handle item : batches) {
    const auto batch = nb::cast<Batch>(item);
    const WriteOp assign{WriteKind::kAssign, name, ViewKeys(std::get<0>(batch)),
                         ViewColumns(std::get<1>(batch))};
    Call([&]() -> Status {
      RETURN_IF_ERROR(InVariable(CheckValues(assign, draft->schema()), name));
      return InVariable(draft->Add(assign, std::get<2>(batch)), name);
    });
  }
  self.With([&](Store& store) -> Status {
    RETURN_IF_ERROR(draft->Commit());
    return store.Load(name, directory.path(), {.upload = true});
  });
}

}  // namespace

void BindReplaceRows(nb::class_<StoreHandle>& store) {
  store.def("counters", ReadCounters).def("replace_rows", ReplaceRows);
}

}  // namespace sparsekv::python
