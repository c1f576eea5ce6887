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
  // A call that changes the store. `message` gets the session to put in its first message.
  struct Change {
    size_t server = 0;
    std::string_view method;
    std::function<grpc::ByteBuffer(size_t index, const v1::Session&)> message;
    size_t messages = 1;
  };

  static StatusOr<std::unique_ptr<Cluster>> Connect(std::string_view addresses,
                                                    const Client::Options& options);
  // Does not wait for the servers, or put them in order. It is good only for ProbeRecoveries.
  static StatusOr<std::unique_ptr<Cluster>> Unplaced(std::string_view addresses,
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
  // Applies each change once. At most one may go to each server.
  Status RunChanges(std::span<const Change> changes);
  StatusOr<std::vector<PhaseReply>> RunPhase(std::vector<PhaseRequest> requests,
                                             bool accept_loss) override;

  // What the calls so far have heard.
  RecoveryNews recovery_news() const;
  // Asks every server whether it is recovering, and waits only a moment for the answers.
  void ProbeRecoveries() const;

  // A call of plain messages. Both must outlive it.
  template <typename Request>
  Call Plain(size_t index, std::string_view method, Request& request,
             google::protobuf::MessageLite& reply, bool with_receipts = true) const {
    Connection& connection = server(index);
    return {&connection, method,
            [&request, &connection, with_receipts](size_t, bool) {
              connection.Describe(*request.mutable_session(), with_receipts);
              return Pack(request);
            },
            [&reply](const grpc::ByteBuffer& message) { return Unpack(message, reply).status(); }};
  }

 private:
  struct Writer {
    uint64_t id;
    uint64_t sequence;
  };

  Writer TakeWriter();
  Status GreetAll(std::chrono::milliseconds timeout, IfRecovering if_recovering) const;

  const std::vector<std::unique_ptr<Connection>> servers_;
  const Routes routes_;
  const std::chrono::milliseconds timeout_;

  Mutex mutex_;
  std::vector<Writer>
      idle_writers_;  // Guarded by mutex_. As many as there have been writes at once.
};

}  // namespace sparsekv
