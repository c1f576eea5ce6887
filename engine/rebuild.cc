#include "engine/rebuild.h"

#include <nlohmann/json.hpp>

#include "base/hash.h"

#include "engine/row_read.h"
#include "engine/row_write.h"

namespace sparsekv {

Json Encode(const LoggedLoad& load) {
  Json plans = Json::array();
  for (const LoadPlan& plan : load.plans) {
    plans.push_back({{"name", plan.name},
                     {"spec", Json::parse(ToJson(plan.spec))},
                     {"stored_seed", Hex(plan.stored_seed)},
                     {"saved", Encode(plan.saved)},
                     {"weights_only", plan.how.weights_only},
                     {"key_offset", Hex(plan.how.key_offset)}});
  }
  return {{"load", std::move(plans)}, {"directory", load.directory}};
}

LoggedLoad DecodeLoad(const Json& change) {
  LoggedLoad load{change.at("directory")};
  for (const Json& plan : change.at("load")) {
    load.plans.push_back({plan.at("name"),
                          DecodeSpec(plan.at("spec")),
                          FromHex(plan.at("stored_seed")),
                          DecodeVariable(plan.at("saved")),
                          {plan.at("weights_only"), FromHex(plan.at("key_offset"))}});
  }
  return load;
}

StatusOr<VariablePtr> BuildFromParts(Tiers& tiers, const PartSource& source, const LoadPlan& plan) {
  VariablePtr variable = NewVariable(tiers, plan.name, plan.spec, plan.stored_seed);
  variable->steps = plan.how.weights_only ? 0 : plan.saved.steps;
  RETURN_IF_ERROR(LoadParts(source, plan.saved, plan.how, variable));
  return variable;
}

StatusOr<VariablePtr> BuildFromWeights(const Variable& old, const VariableSpec& spec,
                                       absl::FunctionRef<Status(uint64_t rows)> progress) {
  VariablePtr variable =
      NewVariable(old.table->tiers(), old.name, spec, old.accessor.stored_seed());
  const std::string weights(kWeights);
  for (ScanCursor cursor; !cursor.done;) {
    ASSIGN_OR_RETURN(const ScanBatch batch, ScanRows(old, {&weights, 1}, cursor));
    RETURN_IF_ERROR(WriteUnlogged(
        variable, {WriteKind::kAssign, old.name, batch.keys, {{kWeights, batch.columns[0]}}},
        MergedWrite::Values::kAny));
    RETURN_IF_ERROR(progress(batch.keys.size()));
  }
  return variable;
}

}  // namespace sparsekv
