#include "engine/save/rebuild.h"

#include <nlohmann/json.hpp>

#include "accessor/row_converter.h"
#include "base/hash.h"
#include "engine/variable/bulk_rows.h"
#include "table/snapshot.h"

namespace sparsekv {

Json Encode(const LoggedLoad& load) {
  Json plans = Json::array();
  for (const LoadPlan& plan : load.plans) {
    plans.push_back({{"name", plan.name},
                     {"spec", EncodeSpec(plan.spec)},
                     {"stored_seed", Hex(plan.stored_seed)},
                     {"counters", Encode(plan.counters)},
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
                          DecodeCounters(plan.at("counters")),
                          DecodeVariable(plan.at("saved")),
                          {plan.at("weights_only"), FromHex(plan.at("key_offset"))}});
  }
  return load;
}

StatusOr<VariablePtr> BuildFromParts(Tiers& tiers, const PartSource& source, const LoadPlan& plan) {
  const SavedVariable& saved = plan.saved;
  if (saved.layers.size() == 1)
    RETURN_IF_ERROR(InVariable(saved.CheckCount(saved.layers[0].keys()), plan.name));
  VariablePtr variable = NewVariable(tiers, plan.name, plan.spec, plan.stored_seed);
  variable->SetCounters(plan.counters);
  RETURN_IF_ERROR(LoadParts(source, saved, plan.how, variable));
  if (tiers.routes().range().size() != kPartitions) return variable;
  KeyCount found = variable->table->stats().keys;
  // Such a load skips waiting keys.
  if (plan.how.weights_only) found.waiting = saved.keys().waiting;
  RETURN_IF_ERROR(InVariable(saved.CheckCount(found), plan.name));
  return variable;
}

StatusOr<VariablePtr> BuildFromRows(const Variable& old, const VariableSpec& spec,
                                    const RowProgress& progress) {
  VariablePtr variable =
      NewVariable(old.table->tiers(), old.name, spec, old.accessor.stored_seed());
  variable->SetCounters(old.counters());
  variable->made_by = old.made_by;
  if (spec.optimizer.index() != old.accessor.spec().optimizer.index()) variable->steps = 0;
  const RowConverter converter(old.accessor.spec(), variable->accessor,
                               RowConverter::Keep::kAllThatFits, old.clock);
  Table& table = *variable->table;
  const KeyCount keys = old.table->stats().keys;
  // How many of a click-through variable's rows are full is not known, so take none to be.
  const auto full = static_cast<double>(spec.accessor ? 0 : keys.rows);
  const bool ingest =
      ShouldIngest(table, full, static_cast<double>(keys.rows + keys.waiting) - full);
  if (!ingest) table.ExpectRows(static_cast<uint64_t>(full));
  KeyCount found;
  for (ScanCursor cursor; !cursor.done;) {
    ASSIGN_OR_RETURN(const Records rows, NextRows(*old.table, cursor));
    for (size_t i = 0; i < rows.size(); ++i) found.Add(rows[i].row_kind(), 1);
    const auto convert = [&](size_t i, std::byte* payload) {
      return converter.Convert(rows[i].row_kind(), rows[i].payload(), payload);
    };
    RETURN_IF_ERROR(ingest ? IngestRows(table, KeysOf(rows), convert)
                           : PutRows(table, KeysOf(rows), convert));
    RETURN_IF_ERROR(progress(rows.size()));
  }
  RETURN_IF_ERROR(InVariable(CheckRowCount(found, old.table->stats().keys), old.name));
  return variable;
}

}  // namespace sparsekv
