// Builds a new variable from a save (for a load), or from an old variable (for a configure). The
// log records how to build it, not its rows, so replay builds it again.
#pragma once

#include "engine/save/part_loader.h"

namespace sparsekv {

// How a load makes one variable.
struct LoadPlan {
  // A plan that restores the variable exactly as it was saved.
  static LoadPlan Whole(const std::string& name, const SavedVariable& saved) {
    return {name, saved.spec, saved.stored_seed, saved.counters, saved, {}};
  }
  std::string name;
  VariableSpec spec;
  uint64_t stored_seed = 0;
  Counters counters;
  SavedVariable saved;
  PartLoading how;
};

// What the log records about a load.
struct LoggedLoad {
  std::string directory;  // The subdirectory of the data directory that has copies of the parts.
  std::vector<LoadPlan> plans;
};

Json Encode(const LoggedLoad& load);
// Throws on bad JSON, so call it inside CatchBadJson.
LoggedLoad DecodeLoad(const Json& change);

// Fails if the parts have more or fewer rows than the manifest says. A server that loads only its
// share of an incremental save cannot check that, so the coordinator adds up the shares instead.
StatusOr<VariablePtr> BuildFromParts(Tiers& tiers, const PartSource& source, const LoadPlan& plan);

// Copies the rows of `old`, keeping the fields that `spec` still has. Fails if it misses a row.
// Nothing may write to `old` meanwhile.
StatusOr<VariablePtr> BuildFromRows(const Variable& old, const VariableSpec& spec,
                                    const RowProgress& progress);

}  // namespace sparsekv
