// Makes a new variable from a save, or from an old one with another spec. The log holds the
// recipe and not the rows, so replay makes the variable again.
#pragma once

#include "engine/save/part_loader.h"

namespace sparsekv {

// How a load makes one variable.
struct LoadPlan {
  // Just as it was saved.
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

// The log's record of a load.
struct LoggedLoad {
  std::string directory;  // In the data directory, with the parts.
  std::vector<LoadPlan> plans;
};

Json Encode(const LoggedLoad& load);
// Throws what CatchBadJson catches.
LoggedLoad DecodeLoad(const Json& change);

// Both fail unless they find as many rows as there should be. A server that has only a share of an
// incremental save cannot tell, so there the coordinator adds up the shares.
StatusOr<VariablePtr> BuildFromParts(Tiers& tiers, const PartSource& source, const LoadPlan& plan);

// Keeps what the new spec has room for. Nothing may write to `old` meanwhile.
StatusOr<VariablePtr> BuildFromRows(const Variable& old, const VariableSpec& spec,
                                    const RowProgress& progress);

}  // namespace sparsekv
