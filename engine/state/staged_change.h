// Builds what a change of the catalog will put there, beside the variables in use. A change is a
// list of edits, which docs/formats/log.md describes. The log records the edits and not the rows,
// so replay builds them again with this same code.
#pragma once

#include "engine/log/retry_ledger.h"
#include "engine/save/rebuild.h"
#include "engine/state/cluster_record.h"

namespace sparsekv {

struct StagedChange {
  struct Replacement {
    std::string name;
    VariablePtr variable;  // Null for a drop.
    // The variable shares the table of the one that it replaces, and takes over its counters.
    bool keeps_table = false;
    Counters least_counters;
  };

  uint64_t id = 0;  // 0 for a change that one server makes by itself.
  std::vector<Replacement> replacements;
  std::optional<ClusterRecord> cluster;
  Sequences partial_writes;  // See RetryLedger::Overtake.
  // Whether it leaves files that only a recovery point frees, or is slow to replay.
  bool wants_recovery_point = false;
};

// The text of a change's log record.
std::string EncodeChange(uint64_t id, const Json& edits);
Json CreateEdit(std::string_view name, const VariableSpec& spec);
Json DropEdit(std::string_view name);
Json ConfigureEdit(std::string_view name, const VariableSpec& spec);

// These two throw on bad JSON, so call them inside CatchBadJson.
uint64_t IdOfChange(const Json& change);
Json EditsOfChange(const Json& change);

struct ChangeSources {
  std::span<const WriteOp> first_rows;  // For a create.
  // The parts of a load, by the name of the folder that the edit gives.
  std::function<PartSource(const std::string& folder)> parts;
  RowProgress progress;
  Leniency leniency = {};
};

// No other change of the same variables may be under way, and nothing may write to a variable whose
// rows a configure rewrites.
StatusOr<StagedChange> StageChange(Tiers& tiers, const Catalog& catalog, std::string_view change,
                                   const ChangeSources& sources);

Status CheckSameShape(const VariableSpec& wanted, const VariableSpec& given);

}  // namespace sparsekv
