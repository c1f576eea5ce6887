// The objects that hold a store's rows, and how to open a read-only store on a source: a save, or
// the data directories of a stopped store.
#pragma once

#include "base/scratch_directory.h"
#include "engine/state/data_directory.h"
#include "engine/state/save_follower.h"

namespace sparsekv {

// Any field may be null. Order matters, since fields are destroyed last to first: the follower
// writes to the state, and the state keeps files in the scratch directory.
struct Storage {
  std::unique_ptr<ScratchDirectory> scratch;
  std::unique_ptr<DataDirectory> directory;
  std::unique_ptr<StoreState> own_state;  // Set only if `directory` is null.
  std::unique_ptr<SaveFollower> follower;
  // Set for a save that is not followed. It reads the attachment when that is asked for.
  std::function<StatusOr<ShownSave>(bool with_attachment)> shown;

  StoreState& state() const { return directory ? directory->state() : *own_state; }
};

// Sets storage.own_state to a store state with no variables.
Status OpenEmptyState(const TierOptions& options, Storage& storage);

// Copies options.source into memory and a scratch directory. If the source is one server's data
// directory, this sets options.server_index and options.server_count to that server's.
StatusOr<Storage> CopySource(LargeScaleKV::Options& options, TierOptions tiers);

}  // namespace sparsekv
