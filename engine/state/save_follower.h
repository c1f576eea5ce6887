// Keeps a read-only store up to date with a save directory that a trainer keeps saving to.
//
// Each read sees all variables as of one save, through an immutable View. A variable's new layers
// are first loaded into separate tables, called a patch. One new view then shows all the patches at
// once. When no read uses an older view any more, each patch is merged into its variable's table,
// which changes nothing that reads see.
#pragma once

#include "base/mutex.h"
#include "base/threads.h"
#include "engine/save/save_directory.h"
#include "engine/state/store_state.h"
#include "engine/variable/row_read.h"
#include "sparsekv/large_scale_kv.h"

namespace sparsekv {

// Thread-safe. The store state must outlive the follower, and nothing else may change it.
class SaveFollower {
 public:
  // Loads the save first, if there is one.
  static StatusOr<std::unique_ptr<SaveFollower>> Start(StoreState& state, SaveDirectory directory,
                                                       const LargeScaleKV::Source& source);
  SaveFollower(StoreState& state, SaveDirectory directory)
      : state_(state), directory_(std::move(directory)) {}
  ~SaveFollower();

  Status Read(std::span<const ReadOp> ops) const;
  // Waits up to a second for the patches to be merged. Sizes and scans ignore patches, so until
  // then they lag behind Read.
  void AwaitMerge() const;

 private:
  struct FollowedVariable {
    VariablePtr variable;
    // How many of the save's layers are loaded, and the id of the last.
    size_t layers = 0;
    uint64_t last_layer = 0;
    std::optional<Patch> patch = std::nullopt;
  };
  using View = std::map<std::string, FollowedVariable, std::less<>>;

  std::shared_ptr<const View> Current() const;
  void Publish(View view, bool merging);
  // The methods below run only in Start, and after that on poller_'s thread.
  void Poll(const std::function<void(const Status&)>& report);
  std::string Fingerprint() const;
  Status CatchUp();
  StatusOr<FollowedVariable> Load(const std::string& name, const SavedVariable& saved,
                                  const View& old);
  Status Merge();

  StoreState& state_;
  const SaveDirectory directory_;
  std::atomic<bool> stopping_ = false;

  mutable Mutex mutex_;
  mutable std::condition_variable merged_;
  std::shared_ptr<const View> view_ ABSL_GUARDED_BY(mutex_) = std::make_shared<View>();
  bool merging_ ABSL_GUARDED_BY(mutex_) = false;

  // Used only in Start, and after that on poller_'s thread.
  std::vector<std::weak_ptr<const View>> old_views_;
  std::optional<std::string> fingerprint_;  // Identifies the manifest that was tried last.
  Status outcome_;
  bool started_ = false;
  std::chrono::steady_clock::time_point tried_;
  std::unique_ptr<Periodic> poller_;
};

}  // namespace sparsekv
