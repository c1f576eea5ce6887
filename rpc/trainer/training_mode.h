// What each of a communicator's modes does with pushes.
#pragma once

#include "engine/request/requests.h"
#include "rpc/group/member.h"
#include "sparsekv/communicator.h"

namespace sparsekv {

// Thread-safe. A failure that loses pushes goes to Member::Fail.
class PushPolicy {
 public:
  // All must outlive the policy.
  struct Context {
    Store& store;
    Member& member;
    const Communicator::Options& options;
  };

  virtual ~PushPolicy() = default;

  // The pushes are valid.
  virtual Status Push(std::span<const WriteOp> ops) = 0;
  virtual Status Step() = 0;
  virtual Status FinishThread() { return OkStatus(); }
  virtual Status Flush() = 0;
  // Comes before a call that goes straight to the store.
  virtual Status Settle() { return Flush(); }
  // Flushes, and refuses later pushes.
  virtual Status Finish() = 0;
  virtual Status Read(std::span<const ReadOp> ops) { return context_.store.Read(ops); }

 protected:
  explicit PushPolicy(const Context& context) : context_(context) {}

  const Context context_;
};

inline Status NotRunning() {
  return FailedPrecondition("the communicator is not running; start it first");
}

// kSync and kHalfAsync, kAsync, and kGeo.
std::unique_ptr<PushPolicy> NewSyncMode(const PushPolicy::Context& context);
std::unique_ptr<PushPolicy> NewAsyncMode(const PushPolicy::Context& context);
StatusOr<std::unique_ptr<PushPolicy>> NewGeoMode(const PushPolicy::Context& context);

}  // namespace sparsekv
