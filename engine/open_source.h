// What holds a store's rows: memory alone, a data directory, or a scratch copy of something else.
#pragma once

#include "base/scratch_directory.h"
#include "engine/state/data_directory.h"
#include "engine/state/save_follower.h"

namespace sparsekv {

// Any part may be null. They go in the reverse of this order.
struct Storage {
  std::unique_ptr<ScratchDirectory> scratch;
  std::unique_ptr<DataDirectory> directory;
  std::unique_ptr<StoreState> own_state;  // If there is no directory.
  std::unique_ptr<SaveFollower> follower;

  StoreState& state() const { return directory ? directory->state() : *own_state; }
};

// Gives `backing` an empty core of its own.
Status OpenEmptyState(const TierOptions& options, Storage& storage);

// For options with a source. One server's data directory sets their index and count.
StatusOr<Storage> CopySource(LargeScaleKV::Options& options, TierOptions tiers);

}  // namespace sparsekv
