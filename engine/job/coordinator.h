// The client's side of everything that involves all servers: it keeps the view of the cluster, and
// runs saves, shrinks and changes of the catalog. A store in this process uses it too, as a cluster
// of one server.
#pragma once

#include "engine/job/change_plan.h"
#include "engine/job/job_session.h"
#include "engine/job/writer_pool.h"

namespace sparsekv {

// Thread-safe. coordinator_saves.cc and coordinator_changes.cc have those parts.
class Coordinator {
 public:
  enum class IfLost : uint8_t { kFail, kProceed };

  explicit Coordinator(Participants& servers) : servers_(servers) {}

  // Calls `attempt` with the present view, and again with a new one whenever it returns Stale,
  // unless the cluster was resized. It first founds the cluster, if nobody has. The participants
  // must last until it returns.
  Status WithView(absl::FunctionRef<Status(const ViewPtr&)> attempt,
                  IfLost if_lost = IfLost::kFail);
  // The last sound view, however old. Null if there never was one.
  ViewPtr last_view() const;

  // `first_rows` is empty, or has each server's share of them as the body of a log record.
  Status Create(std::string_view name, const VariableSpec& spec,
                std::span<const std::string> first_rows);
  Status Drop(std::string_view name);
  Status Configure(std::string_view name, const SpecChanges& changes);
  // `group` is the id of the group of trainers that the caller belongs to, or 0.
  StatusOr<std::optional<std::string>> Load(std::optional<std::string_view> name,
                                            const std::string& directory,
                                            const LoadOptions& options, uint64_t group = 0);
  Status AcceptLoss();

  StatusOr<Store::PendingSave> StartSave(std::optional<std::string_view> name,
                                         const std::string& directory, const SaveOptions& options);
  Status DeleteSave(const std::string& directory);
  StatusOr<uint64_t> Shrink(std::string_view name, const ShrinkOptions& options);

  // Waits for the running jobs, including saves that go on in the background. Later ones fail.
  void Close();

 private:
  struct Save;
  struct Change;
  // Close waits until every ticket is destroyed.
  using Ticket = std::shared_ptr<void>;

  StatusOr<Ticket> TakeTicket();
  StatusOr<ViewPtr> CurrentView(IfLost if_lost);

  Status Found(const ViewPtr& view);
  // Repeats Attempt until the change is finished everywhere, or has failed for good.
  Status RunChange(Change& change, IfLost if_lost = IfLost::kFail);
  Status Attempt(Change& change, const ViewPtr& view, Store::WriteId id);
  static Status RunPhases(Change& change, JobSession& session, Store::WriteId id);

  static Status CutSave(Save& save, const std::string& directory);
  static StatusOr<SaveResult> FinishSave(Save& save);

  Participants& servers_;
  WriterPool writers_;
  mutable Mutex mutex_;
  ViewPtr view_ ABSL_GUARDED_BY(mutex_);
  std::condition_variable ticket_returned_;
  size_t tickets_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace sparsekv
