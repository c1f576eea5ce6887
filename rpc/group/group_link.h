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
    size_t end = 0;  // It may be beyond the last, since a resize changes their number.
  };
  static constexpr size_t kAllServers = SIZE_MAX;

  // `store` must outlive the link.
  static StatusOr<std::shared_ptr<GroupLink>> To(Store& store);
  virtual ~GroupLink() = default;

  virtual size_t server_count() const = 0;
  virtual std::chrono::milliseconds timeout() const = 0;

  // Sends the request to all of these servers at once. If `refused` is not null, it is set to
  // whether an error came from a server, rather than from a failure to reach one. Heartbeats and
  // aborts fail if a server is recovering, and other requests wait for it.
  virtual StatusOr<std::vector<v1::GroupReply>> Ask(Servers servers,
                                                    const v1::GroupRequest& request,
                                                    std::chrono::milliseconds timeout,
                                                    bool* refused) = 0;
  // Like Store::Write, but refused if the member has been replaced. The pushes of a sync step go to
  // every server, and it returns whether all of them have applied that step already.
  virtual StatusOr<bool> WriteAs(const v1::Membership& who, std::span<const WriteOp> ops) = 0;

  // As in Cluster. The defaults suit a store in this process, which has already recovered.
  virtual RecoveryNews recovery_news() { return {}; }
  virtual void ProbeRecoveries() {}
};

// Whether the request goes to the gRPC method Meet, rather than Await.
inline bool IsMeeting(const v1::GroupRequest& request) {
  return request.has_join() || request.has_leave();
}

}  // namespace sparsekv
