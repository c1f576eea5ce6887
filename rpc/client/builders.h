// Sends log records to the servers that build a resize's new stores.
#pragma once

#include "engine/log/log_record.h"
#include "rpc/client/locate.h"

namespace sparsekv {

// Not thread-safe. Every call can be interrupted.
class Builders {
 public:
  // A builder in this process, which is called without gRPC.
  struct Local {
    ServerId id = 0;
    std::function<Status(const v1::MoveRequest&, const EncodedRecord&)> receive;
  };

  // Fails if the map has no resize, or has forgotten one of its builders.
  static StatusOr<Builders> Of(const ClusterMap& map, const Dialer& dial, Local local);

  size_t count() const { return shares_.size(); }
  // Adds the record to each copy of the share.
  Status Send(size_t share, const EncodedRecord& record);
  // Adds the record, unless it is null, to every copy of every share. It returns their replies, by
  // share, once they have applied and synced all that they have. See MoveRequest for `last_run`.
  using Replies = std::vector<std::vector<v1::MoveReply>>;
  StatusOr<Replies> Settle(const EncodedRecord* record, std::chrono::milliseconds timeout,
                           uint64_t last_run = 0);

 private:
  struct Builder {
    ServerId id;
    std::unique_ptr<Connection> connection;
  };

  v1::MoveRequest NextRequest();

  uint64_t layout_ = 0;
  Local local_;
  std::vector<std::vector<Builder>> shares_;
  uint64_t sender_ = 0;
  uint64_t requests_ = 0;
};

}  // namespace sparsekv
