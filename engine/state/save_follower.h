// Keeps a read-only store up to date with a save directory that a trainer keeps saving to.
//
// Each read sees all variables as of one save, through an immutable View. A variable's new layers
// are first loaded into separate tables, called a patch. One new view then shows all the patches at
// once. When no read uses an older view any more, each patch is merged into its variable's table,
// which changes nothing that reads see.
//
// Several followers load a save at different speeds. So each of them keeps the previous view for as
// long as clients ask for it, which they do until all have the new one.
#pragma once

#include "base/mutex.h"
#include "base/threads.h"
#include "engine/save/save_directory.h"
#include "engine/state/store_state.h"
#include "engine/variable/row_read.h"
#include "sparsekv/large_scale_kv.h"

namespace sparsekv {

// The ids of the saves that a store can answer from. 0 stands for none.
struct SavesOnOffer {
  uint64_t latest = 0;
  uint64_t previous = 0;
};

// Thread-safe. The store state must outlive the follower, and nothing else may change it.
class SaveFollower {
 public:
  // Loads the save first, if there is one.
  static StatusOr<std::unique_ptr<SaveFollower>> Start(StoreState& state, SaveDirectory directory,
                                                       const LargeScaleKV::Source& source);
  SaveFollower(StoreState& state, SaveDirectory directory)
      : state_(state), directory_(std::move(directory)) {}
  ~SaveFollower();

  // Reads from the save `wanted` if that is on offer, and otherwise from the latest. Returns the id
  // of the one that it has read.
  StatusOr<uint64_t> Read(std::span<const ReadOp> ops, uint64_t wanted) const;
  // Chooses the save as Read does. Only server 0 has attachments.
  ShownSave Shown(uint64_t wanted, bool with_attachment) const;
  SavesOnOffer offer() const;

  struct Ages {
    // Since the directory was first found to have a save that is not shown, or to be unreadable.
    std::chrono::duration<double> behind{};
    std::optional<std::chrono::duration<double>> since_switch;  // Nothing until a save is shown.
  };
  Ages ages() const;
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
  struct View {
    std::map<std::string, FollowedVariable, std::less<>> variables;
    uint64_t save = 0;
    std::shared_ptr<const std::string> attachment;
  };
  using Clock = std::chrono::steady_clock;

  static Status ReadFrom(const View& view, std::span<const ReadOp> ops);
  std::shared_ptr<const View> Choose(uint64_t wanted) const;
  std::shared_ptr<const View> Current() const { return Choose(0); }
  void Publish(View view, bool merging);
  // The methods below run only in Start, and after that on poller_'s thread.
  void Poll(const std::function<void(const Status&)>& report);
  Status CatchUp();
  StatusOr<FollowedVariable> Load(const std::string& name, const SavedVariable& saved,
                                  const View& old);
  void OfferPreviousWhileWanted();
  Status Merge();
  std::chrono::milliseconds poll_interval() const;
  bool is_one_of_several() const;

  StoreState& state_;
  const SaveDirectory directory_;
  std::atomic<bool> stopping_ = false;

  mutable Mutex mutex_;
  mutable std::condition_variable merged_;
  std::shared_ptr<const View> view_ ABSL_GUARDED_BY(mutex_) = std::make_shared<View>();
  std::shared_ptr<const View> previous_ ABSL_GUARDED_BY(mutex_);  // Null unless it is on offer.
  mutable Clock::time_point previous_wanted_at_ ABSL_GUARDED_BY(mutex_);
  bool merging_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point switched_at_ ABSL_GUARDED_BY(mutex_);
  std::optional<Clock::time_point> behind_since_ ABSL_GUARDED_BY(mutex_);

  // Used only in Start, and after that on poller_'s thread.
  std::vector<std::weak_ptr<const View>> old_views_;
  std::optional<std::string> fingerprint_;  // Identifies the manifest that was tried last.
  Status outcome_;
  bool started_ = false;
  Clock::time_point tried_;
  std::unique_ptr<Periodic> poller_;
};

}  // namespace sparsekv
