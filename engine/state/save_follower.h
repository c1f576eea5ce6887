// Keeps a read-only store equal to a save that is being written to.
//
// New layers are loaded beside a variable as a patch, and one new view shows all variables' patches
// at once. When no read uses the old view any more, the patches are merged in behind the new one.
#pragma once

#include "base/mutex.h"
#include "base/threads.h"
#include "engine/save/save_directory.h"
#include "engine/state/store_state.h"
#include "engine/variable/row_read.h"
#include "sparsekv/large_scale_kv.h"

namespace sparsekv {

// Thread-safe. Nothing else may change the core, which must outlive it.
class SaveFollower {
 public:
  // Loads the save first, if there is one.
  static StatusOr<std::unique_ptr<SaveFollower>> Start(StoreState& state, SaveDirectory directory,
                                                       const LargeScaleKV::Source& source);
  SaveFollower(StoreState& state, SaveDirectory directory)
      : state_(state), directory_(std::move(directory)) {}
  ~SaveFollower();

  Status Read(std::span<const ReadOp> ops) const;
  // Gives the core's sizes and scans a moment to catch up with reads.
  void AwaitMerge() const;

 private:
  struct Member {
    VariablePtr variable;
    size_t layers = 0;
    uint64_t last_layer = 0;
    std::optional<Patch> patch = std::nullopt;
  };
  using View = std::map<std::string, Member, std::less<>>;

  std::shared_ptr<const View> Current() const;
  void Publish(View view, bool merging);
  // The rest run on one thread at a time.
  void Poll(const std::function<void(const Status&)>& report);
  std::string Stamp() const;
  Status CatchUp();
  StatusOr<Member> Load(const std::string& name, const SavedVariable& saved, const View& old);
  Status Merge();

  StoreState& state_;
  const SaveDirectory directory_;
  std::atomic<bool> stopping_ = false;

  mutable Mutex mutex_;
  mutable std::condition_variable merged_;
  std::shared_ptr<const View> view_ = std::make_shared<View>();  // Guarded by mutex_.
  bool merging_ = false;                                         // Guarded by mutex_.

  std::vector<std::weak_ptr<const View>> old_views_;
  std::optional<std::string> stamp_;  // Of the manifest that was tried last.
  Status outcome_;
  bool started_ = false;
  std::chrono::steady_clock::time_point tried_;
  std::unique_ptr<Periodic> poller_;
};

}  // namespace sparsekv
