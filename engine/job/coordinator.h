// Takes every server through the steps of a save, a load, a change of spec or a shrink. A store in
// this process is a cluster of one, so it and a client share all of this.
#pragma once

#include "base/mutex.h"
#include "engine/job/jobs.h"
#include "sparsekv/store.h"

namespace sparsekv {

// Thread-safe.
class Participants {
 public:
  virtual ~Participants() = default;
  virtual size_t count() const = 0;
  // One request for each of the first servers, all at once. `accept_loss` goes on even if a server
  // has lost writes, and forgets about those once a reply has a receipt.
  virtual StatusOr<std::vector<PhaseReply>> RunPhase(std::vector<PhaseRequest> requests,
                                                     bool accept_loss) = 0;
};

// Thread-safe.
class Coordinator {
 public:
  explicit Coordinator(Participants& servers) : servers_(servers) {}

  StatusOr<Store::PendingSave> StartSave(std::optional<std::string_view> name,
                                         const std::string& directory, const SaveOptions& options);
  StatusOr<std::optional<std::string>> Load(std::optional<std::string_view> name,
                                            const std::string& directory,
                                            const LoadOptions& options);
  Status Configure(std::string_view name, VariableSpec spec, const SpecChanges& changes);
  StatusOr<uint64_t> Shrink(std::string_view name, const ShrinkOptions& options);

  // Waits for the calls in progress and the saves that they started. Later calls fail.
  void Close();

 private:
  class JobSession;
  struct Save;

  StatusOr<std::unique_ptr<JobSession>> Open(const ProgressCallback& progress,
                                             bool accept_loss = false);
  static Status CutSave(Save& save, const std::string& directory);
  static StatusOr<SaveResult> FinishSave(Save& save);

  Participants& servers_;
  Mutex mutex_;  // Guards the rest.
  std::condition_variable ended_;
  size_t dialogues_ = 0;
  bool closed_ = false;
};

}  // namespace sparsekv
