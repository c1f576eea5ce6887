// Makes a new variable from a save, or from an old one with another optimizer. The log holds the
// recipe and not the rows, so replay makes the variable again.
#pragma once

#include "engine/part_loader.h"

namespace sparsekv {

// How a load makes one variable.
struct LoadPlan {
  std::string name;
  VariableSpec spec;
  uint64_t stored_seed = 0;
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

StatusOr<VariablePtr> BuildFromParts(Tiers& tiers, const PartSource& source, const LoadPlan& plan);

// Whether going from one spec to the other leaves the rows as they are.
inline bool KeepsState(const VariableSpec& from, const VariableSpec& to) {
  return from.optimizer.index() == to.optimizer.index();
}

// Copies the weights, and starts the rest afresh. Nothing may write to `old` meanwhile.
StatusOr<VariablePtr> BuildFromWeights(const Variable& old, const VariableSpec& spec,
                                       absl::FunctionRef<Status(uint64_t rows)> progress);

}  // namespace sparsekv
