// The interface of a communicator's modes, which decide when and how pushes reach the store.
#pragma once

#include "engine/request/requests.h"
#include "rpc/group/member.h"
#include "sparsekv/communicator.h"

namespace sparsekv {

// Thread-safe. If a mode loses pushes, it must fail the group with Member::Fail.
class TrainingMode {
 public:
  // All three must outlive the mode.
  struct Context {
    Store& store;
    Member& member;
    const Communicator::Options& options;
  };

  virtual ~TrainingMode() = default;

  // The caller has checked the pushes.
  virtual Status Push(std::span<const WriteOp> ops) = 0;
  virtual Status Step() = 0;
  virtual Status FinishThread() { return OkStatus(); }
  virtual Status Flush() = 0;
  // Runs before a call that goes straight to the store, such as an assign or a save.
  virtual Status BeforeDirectCall() { return Flush(); }
  // Flushes, and refuses later pushes.
  virtual Status Finish() = 0;
  virtual Status Read(std::span<const ReadOp> ops) { return context_.store.Read(ops); }

 protected:
  explicit TrainingMode(const Context& context) : context_(context) {}

  const Context context_;
};

inline Status NotRunning() {
  return FailedPrecondition("the communicator is not running; start it first");
}

// NewSyncMode serves both kSync and kHalfAsync.
std::unique_ptr<TrainingMode> NewSyncMode(const TrainingMode::Context& context);
std::unique_ptr<TrainingMode> NewAsyncMode(const TrainingMode::Context& context);
StatusOr<std::unique_ptr<TrainingMode>> NewGeoMode(const TrainingMode::Context& context);

}  // namespace sparsekv
