// All of a client's servers, in the order of their indexes.
#pragma once

#include "engine/job/participants.h"
#include "rpc/client/fanout.h"
#include "rpc/client/router.h"
#include "sparsekv/client.h"
#include "table/key_batch.h"

namespace sparsekv {

StatusOr<Dialer> DialerFor(const Client::Options& options);
// Opens a connection to each address, without waiting for the servers.
StatusOr<Connections> OpenConnections(std::string_view addresses, const Client::Options& options);
// A call of Hello, which fails if the server is older than this client. `request` and `reply` must
// outlive it.
Call HelloCall(Connection& server, const v1::HelloRequest& request, v1::HelloReply& reply);

// Thread-safe.
class Cluster final : public Participants {
 public:
  // Learns the index of each server, and checks that none is missing. Under etcd, it learns the map
  // from the first server that answers.
  static StatusOr<std::unique_ptr<Cluster>> Connect(std::string_view addresses,
                                                    const Client::Options& options);
  // If the servers' indexes are not known, use only ProbeRecoveries and recovery_news.
  Cluster(Connections servers, std::chrono::milliseconds timeout, bool share_memory = false);
  Cluster(ClusterMap map, std::vector<std::string> seeds, Dialer dial,
          const Client::Options& options);
  ~Cluster() override;

  size_t count() const override { return servers_.size(); }
  std::string name(size_t index) const override { return server(index).name(); }
  std::chrono::milliseconds timeout() const override { return timeout_; }
  std::chrono::milliseconds lease() const override;
  StatusOr<std::vector<Standing>> Greet(std::span<const Evidence> evidence) override;
  StatusOr<std::vector<PhaseReply>> RunPhase(const View& view,
                                             std::vector<PhaseRequest> requests) override;

  Connection& server(size_t index) const { return *servers_[index]; }
  const Routes& routes() const { return routes_; }
  Status Run(std::span<Call> calls) const { return RunCalls(calls, timeout_, *streams_); }

  bool resized() const override { return router_ && router_->resized(); }
  // Once resized() is true, returns the cluster that has taken this one's place.
  std::unique_ptr<Cluster> Successor(const Client::Options& options) const;
  // Null without etcd.
  Router* router() const { return router_.get(); }
  // See Router::FindStandIns.
  Status FindStandIns() { return router_ ? router_->FindStandIns(timeout_) : OkStatus(); }

  // The save that this client's reads ask followers for. See AgreeOnSave.
  mutable std::atomic<uint64_t> agreed_save = 0;

  // What the replies so far have said about any server's recovery.
  RecoveryNews recovery_news() const;
  // Asks every server whether it is recovering, and waits only a moment for the answers.
  void ProbeRecoveries() const;

  // Sets what the client expects of this server. A call without a view is never stale.
  void FillSession(size_t index, const View* view, v1::Session& session) const;

  // Makes a call whose messages are ordinary protobufs, with no packed keys or values. `view`,
  // `request` and `reply` must outlive the call.
  template <typename Request>
  Call PlainCall(size_t index, const View* view, std::string_view method, Request& request,
                 google::protobuf::MessageLite& reply) const {
    return {&server(index), method,
            [this, index, view, &request](size_t, bool) {
              FillSession(index, view, *request.mutable_session());
              return Pack(request);
            },
            [&reply](const grpc::ByteBuffer& message) { return Unpack(message, reply).status(); }};
  }

 private:
  Connections servers_;
  const std::unique_ptr<Router> router_;
  const Routes routes_;
  const std::chrono::milliseconds timeout_;
  const std::unique_ptr<StreamPool> streams_;
};

}  // namespace sparsekv
