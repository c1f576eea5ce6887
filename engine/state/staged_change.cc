#include "engine/state/staged_change.h"

#include <nlohmann/json.hpp>

#include "accessor/row_converter.h"
#include "base/hash.h"
#include "engine/variable/row_write.h"

namespace sparsekv {
namespace {

class Stager {
 public:
  Stager(Tiers& tiers, const Catalog& catalog, const ChangeSources& sources, StagedChange& staged)
      : tiers_(tiers), catalog_(catalog), sources_(sources), staged_(staged) {}

  Status Stage(const Json& edit) {
    if (edit.contains("create")) return Create(edit);
    if (edit.contains("configure")) return Configure(edit);
    if (edit.contains("cluster")) {
      staged_.cluster = DecodeCluster(edit["cluster"]);
      return OkStatus();
    }
    staged_.wants_recovery_point = true;
    if (edit.contains("load")) return Load(edit);
    ASSIGN_OR_RETURN(const VariablePtr variable, catalog_.Get(edit.at("drop").get<std::string>()));
    staged_.replacements.push_back({variable->name});
    return OkStatus();
  }

 private:
  static Counters LeastCounters(const Json& edit) {
    return edit.contains("counters") ? DecodeCounters(edit["counters"]) : Counters();
  }

  Status Create(const Json& edit) {
    const std::string name = edit["create"];
    const VariableSpec spec = DecodeSpec(edit.at("spec"));
    const WriteOp* first_rows = sources_.first_rows.empty() ? nullptr : sources_.first_rows.data();
    RETURN_IF_ERROR(CheckCreate(name, spec, first_rows));
    const VariablePtr variable = NewVariable(
        tiers_, name, spec,
        edit.contains("stored_seed") ? FromHex(edit["stored_seed"]) : StoredSeed(spec, name));
    variable->made_by = edit.contains("made_by") ? FromHex(edit["made_by"]) : staged_.id;
    if (first_rows != nullptr)
      RETURN_IF_ERROR(WriteUnlogged(variable, *first_rows, sources_.leniency));
    staged_.replacements.push_back({name, variable, false, LeastCounters(edit)});
    return OkStatus();
  }

  Status Configure(const Json& edit) {
    ASSIGN_OR_RETURN(const VariablePtr old, catalog_.Get(edit["configure"].get<std::string>()));
    const VariableSpec spec = DecodeSpec(edit.at("spec"));
    RETURN_IF_ERROR(InVariable(CheckSameShape(old->accessor.spec(), spec), old->name));
    const bool keeps_table = KeepsRows(old->accessor.spec(), spec);
    VariablePtr variable;
    if (keeps_table) {
      variable = std::make_shared<Variable>(old->name, spec, old->accessor.stored_seed());
      variable->table = old->table;
      variable->made_by = old->made_by;
    } else {
      ASSIGN_OR_RETURN(variable, BuildFromRows(*old, spec, sources_.progress));
      staged_.wants_recovery_point = true;
    }
    staged_.replacements.push_back({old->name, variable, keeps_table, LeastCounters(edit)});
    return OkStatus();
  }

  Status Load(const Json& edit) {
    LoggedLoad load = DecodeLoad(edit);
    const PartSource parts = sources_.parts(load.directory);
    for (LoadPlan& plan : load.plans) {
      plan.how.leniency = sources_.leniency;
      ASSIGN_OR_RETURN(const VariablePtr variable, BuildFromParts(tiers_, parts, plan));
      variable->made_by = staged_.id;
      staged_.replacements.push_back({plan.name, variable});
    }
    return OkStatus();
  }

  Tiers& tiers_;
  const Catalog& catalog_;
  const ChangeSources& sources_;
  StagedChange& staged_;
};

}  // namespace

std::string EncodeChange(uint64_t id, const Json& edits) {
  return Json{{"change", Hex(id)}, {"edits", edits}}.dump();
}

Json CreateEdit(std::string_view name, const VariableSpec& spec) {
  return {{"create", name}, {"spec", EncodeSpec(spec)}};
}

Json DropEdit(std::string_view name) { return {{"drop", name}}; }

Json ConfigureEdit(std::string_view name, const VariableSpec& spec) {
  return {{"configure", name}, {"spec", EncodeSpec(spec)}};
}

// In version 1 of the log, a record is a single edit.
uint64_t IdOfChange(const Json& change) {
  return change.contains("change") ? FromHex(change["change"]) : 0;
}

Json EditsOfChange(const Json& change) {
  return change.contains("change") ? change.at("edits") : Json::array({change});
}

StatusOr<StagedChange> StageChange(Tiers& tiers, const Catalog& catalog, std::string_view change,
                                   const ChangeSources& sources) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(change));
  StagedChange staged;
  RETURN_IF_ERROR(CatchBadJson([&]() -> Status {
    staged.id = IdOfChange(json);
    Stager stager(tiers, catalog, sources, staged);
    for (const Json& edit : EditsOfChange(json)) RETURN_IF_ERROR(stager.Stage(edit));
    return OkStatus();
  }));
  return staged;
}

Status CheckSameShape(const VariableSpec& wanted, const VariableSpec& given) {
  if (wanted.dim == given.dim && wanted.shape == given.shape) return OkStatus();
  return InvalidArgument("the spec {} has another width or shape than {}", ToJson(given),
                         ToJson(wanted));
}

}  // namespace sparsekv
