// Takes every server through the phases of a job: a save, load, configure or shrink. A client and a
// store in this process both use it; the store acts as a cluster of one server.
#pragma once

#include "base/mutex.h"
#include "engine/job/jobs.h"
#include "sparsekv/store.h"

namespace sparsekv {

// The servers that a Coordinator drives. Thread-safe.
class Participants {
 public:
  virtual ~Participants() = default;
  virtual size_t count() const = 0;
  // Sends requests[i] to server i, all in parallel. There may be fewer requests than servers.
  // Normally a server that has lost acknowledged writes fails the call. With `accept_loss` it does
  // not, and once its reply carries a receipt, the loss is no longer reported.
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
  Status DeleteSave(const std::string& directory);
  Status Configure(std::string_view name, VariableSpec spec, const SpecChanges& changes);
  StatusOr<uint64_t> Shrink(std::string_view name, const ShrinkOptions& options);

  // Waits for the running jobs, including saves that go on in the background. Later calls fail.
  void Close();

 private:
  class JobSession;
  struct Save;

  StatusOr<std::unique_ptr<JobSession>> OpenSession(const ProgressCallback& progress,
                                                    bool accept_loss = false);
  static Status CutSave(Save& save, const std::string& directory);
  static StatusOr<SaveResult> FinishSave(Save& save);

  Participants& servers_;
  Mutex mutex_;
  std::condition_variable session_ended_;
  size_t open_sessions_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace sparsekv
