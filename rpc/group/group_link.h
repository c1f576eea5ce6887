// How a member reaches its group's hosts: over gRPC, or in this process.
#pragma once

#include <chrono>

#include "base/status.h"
#include "rpc/wire/recovery_watch.h"
#include "sparsekv/store.h"
#include "sparsekv/v1/sparsekv.pb.h"

namespace sparsekv {

// Thread-safe.
class GroupLink {
 public:
  struct Servers {
    size_t begin = 0;
    size_t end = 0;
  };

  // `store` must outlive the link.
  static StatusOr<std::shared_ptr<GroupLink>> To(Store& store);
  virtual ~GroupLink() = default;

  virtual size_t server_count() const = 0;
  virtual std::chrono::milliseconds timeout() const = 0;

  // Puts the request to each of these servers at once. `refused` tells an answer that is an error
  // from a failure to get one. Only heartbeats and aborts do not wait for a recovery.
  virtual StatusOr<std::vector<v1::GroupReply>> Ask(Servers servers,
                                                    const v1::GroupRequest& request,
                                                    std::chrono::milliseconds timeout,
                                                    bool* refused) = 0;
  // Store::Write, unless the member has been replaced. A step goes to every server.
  virtual Status WriteAs(const v1::Membership& who, std::span<const WriteOp> ops) = 0;

  // See Cluster. A store in this process has recovered before anyone can wait for it.
  virtual RecoveryNews recovery_news() { return {}; }
  virtual void ProbeRecoveries() {}
};

// Joins and departures go to the method Meet, and the rest to Await.
inline bool IsMeeting(const v1::GroupRequest& request) {
  return request.has_join() || request.has_leave();
}

}  // namespace sparsekv
