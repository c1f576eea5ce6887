// All of a client's servers, in the order of their indexes.
#pragma once

#include "base/mutex.h"
#include "engine/job/coordinator.h"
#include "rpc/client/fanout.h"
#include "sparsekv/client.h"
#include "table/key_batch.h"

namespace sparsekv {

// Thread-safe.
class Cluster final : public Participants {
 public:
  // A call that changes the store. `message` builds the call's message number `index`, and must put
  // the session in the first.
  struct Change {
    size_t server = 0;
    std::string_view method;
    std::function<grpc::ByteBuffer(size_t index, const v1::Session&)> message;
    size_t messages = 1;
  };

  static StatusOr<std::unique_ptr<Cluster>> Connect(std::string_view addresses,
                                                    const Client::Options& options);
  // Opens connections without waiting for the servers or learning their indexes. Use the result
  // only for ProbeRecoveries and recovery_news.
  static StatusOr<std::unique_ptr<Cluster>> ForProbing(std::string_view addresses,
                                                       const Client::Options& options);
  Cluster(std::vector<std::unique_ptr<Connection>> servers, std::chrono::milliseconds timeout)
      : servers_(std::move(servers)),
        routes_(PartitionRange(), servers_.size()),
        timeout_(timeout) {}

  size_t count() const override { return servers_.size(); }
  Connection& server(size_t index) const { return *servers_[index]; }
  const Routes& routes() const { return routes_; }
  std::chrono::milliseconds timeout() const { return timeout_; }

  Status Run(std::span<Call> calls) const { return RunCalls(calls, timeout_); }
  // Sends the changes so that each is applied once, even if it is retried. At most one may go to
  // each server. A caller that passes `id` may itself repeat the changes under that id.
  Status RunChanges(std::span<const Change> changes,
                    std::optional<Store::WriteId> id = std::nullopt);
  StatusOr<std::vector<PhaseReply>> RunPhase(std::vector<PhaseRequest> requests,
                                             bool accept_loss) override;

  // What the replies so far have said about any server's recovery.
  RecoveryNews recovery_news() const;
  // Asks every server whether it is recovering, and waits only a moment for the answers.
  void ProbeRecoveries() const;

  // Makes a call whose messages are ordinary protobufs, with no packed keys or values. `request`
  // and `reply` must outlive the call.
  template <typename Request>
  Call PlainCall(size_t index, std::string_view method, Request& request,
                 google::protobuf::MessageLite& reply, bool with_receipts = true) const {
    Connection& connection = server(index);
    return {&connection, method,
            [&request, &connection, with_receipts](size_t, bool) {
              connection.FillSession(*request.mutable_session(), with_receipts);
              return Pack(request);
            },
            [&reply](const grpc::ByteBuffer& message) { return Unpack(message, reply).status(); }};
  }

 private:
  // The identity by which servers recognize a retried write. Each write in progress has its own.
  using Writer = Store::WriteId;

  Writer TakeWriter();
  Status GreetAll(std::chrono::milliseconds timeout, IfRecovering if_recovering) const;

  const std::vector<std::unique_ptr<Connection>> servers_;
  const Routes routes_;
  const std::chrono::milliseconds timeout_;

  Mutex mutex_;
  std::vector<Writer> idle_writers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
