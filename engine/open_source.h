// What holds a store's rows: memory alone, a data directory, or a scratch copy of something else.
#pragma once

#include "base/scratch_directory.h"
#include "engine/state/data_directory.h"
#include "engine/state/save_follower.h"

namespace sparsekv {

// Any part may be null. They go in the reverse of this order.
struct Backing {
  std::unique_ptr<ScratchDirectory> scratch;
  std::unique_ptr<DataDirectory> directory;
  std::unique_ptr<Core> own_core;  // If there is no directory.
  std::unique_ptr<Follower> follower;

  Core& core() const { return directory ? directory->core() : *own_core; }
};

// Gives `backing` an empty core of its own.
Status OpenCore(const TierOptions& options, Backing& backing);

// For options with a source. One server's data directory sets their index and count.
StatusOr<Backing> CopySource(LargeScaleKV::Options& options, TierOptions tiers);

}  // namespace sparsekv
