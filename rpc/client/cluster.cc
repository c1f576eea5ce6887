#include "rpc/client/cluster.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "rpc/client/streams.h"
#include "rpc/wire/addresses.h"
#include "rpc/wire/security.h"

namespace sparsekv {
namespace {

using std::chrono::milliseconds;

// A killed client holds up the others for this long.
constexpr milliseconds kLease{5000};
// For renewing and ending jobs. A server that is down must not delay that on the others.
constexpr milliseconds kBriefTimeout{2000};
constexpr milliseconds kProbeTimeout{250};

}  // namespace

StatusOr<Dialer> DialerFor(const Client::Options& options) {
  ASSIGN_OR_RETURN(ClientSecrets secrets, ClientSecrets::Of(options));
  return Dialer{std::move(secrets)};
}

StatusOr<Connections> OpenConnections(std::string_view addresses, const Client::Options& options) {
  ASSIGN_OR_RETURN(const std::vector<std::string> each, SplitAddresses(addresses));
  ASSIGN_OR_RETURN(const Dialer dial, DialerFor(options));
  Connections servers;
  for (const std::string& address : each) servers.push_back(dial(address));
  return servers;
}

Call HelloCall(Connection& server, const v1::HelloRequest& request, v1::HelloReply& reply) {
  const auto take_reply = [&reply](const grpc::ByteBuffer& message) {
    RETURN_IF_ERROR(Unpack(message, reply).status());
    if (reply.protocol_version() >= kProtocolVersion) return OkStatus();
    return FailedPrecondition(
        "it speaks version {} of the protocol, and this client version {}; upgrade the server",
        reply.protocol_version(), kProtocolVersion);
  };
  return {&server, "Hello", [&request](size_t, bool) { return Pack(request); }, take_reply};
}

StatusOr<std::unique_ptr<Cluster>> Cluster::Connect(std::string_view addresses,
                                                    const Client::Options& options) {
  ASSIGN_OR_RETURN(Connections servers, OpenConnections(addresses, options));
  v1::HelloRequest request;
  request.mutable_locate();
  std::vector<v1::HelloReply> replies(servers.size());
  std::vector<Call> calls(servers.size());
  for (size_t i = 0; i < servers.size(); ++i) {
    calls[i] = HelloCall(*servers[i], request, replies[i]);
    calls[i].take_reply = [&, i, take = calls[i].take_reply](const grpc::ByteBuffer& message) {
      const Status taken = take(message);
      calls[i].ends_all = !replies[i].map().empty();
      return taken;
    };
  }
  RETURN_IF_ERROR(RunCalls(calls, options.timeout));
  if (const size_t first = std::ranges::find(calls, true, &Call::ends_all) - calls.begin();
      first < calls.size()) {
    ASSIGN_OR_RETURN(ClusterMap map, ClusterMap::Decode(replies[first].map()));
    ASSIGN_OR_RETURN(Dialer dial, DialerFor(options));
    ASSIGN_OR_RETURN(std::vector<std::string> seeds, SplitAddresses(addresses));
    std::swap(seeds[0], seeds[first]);
    return std::make_unique<Cluster>(std::move(map), std::move(seeds), std::move(dial), options);
  }
  for (size_t i = 0; i < servers.size(); ++i)
    servers[i]->SetIdentity(replies[i].server_index(), replies[i].server_count());

  std::ranges::sort(servers, {}, [](const auto& server) { return server->index(); });
  for (size_t i = 0; i < servers.size(); ++i) {
    const Connection& server = *servers[i];
    if (server.count() != servers.size()) {
      return InvalidArgument(
          "{} is one of {} servers, and {} addresses were given (see --index and --count)",
          server.address(), server.count(), servers.size());
    }
    if (i > 0 && server.index() == servers[i - 1]->index()) {
      return InvalidArgument("{} and {} are both server {}", servers[i - 1]->address(),
                             server.address(), server.index());
    }
  }
  return std::make_unique<Cluster>(std::move(servers), options.timeout, options.shared_memory);
}

Cluster::Cluster(Connections servers, milliseconds timeout, bool share_memory)
    : servers_(std::move(servers)),
      routes_(PartitionRange(), servers_.size()),
      timeout_(timeout),
      streams_(std::make_unique<StreamPool>(share_memory)) {}

Cluster::Cluster(ClusterMap map, std::vector<std::string> seeds, Dialer dial,
                 const Client::Options& options)
    : router_(
          std::make_unique<Router>(std::move(map), std::move(seeds), std::move(dial), servers_)),
      routes_(PartitionRange(), servers_.size()),
      timeout_(options.timeout),
      streams_(std::make_unique<StreamPool>(options.shared_memory)) {}

Cluster::~Cluster() = default;

std::unique_ptr<Cluster> Cluster::Successor(const Client::Options& options) const {
  router_->Retire();
  return std::make_unique<Cluster>(router_->map(), router_->seeds(), router_->dial(), options);
}

milliseconds Cluster::lease() const { return kLease; }

void Cluster::FillSession(size_t index, const View* view, v1::Session& session) const {
  session.set_protocol_version(kProtocolVersion);
  session.set_server_index(index);
  session.set_server_count(count());
  if (view == nullptr) return;
  session.set_run(view->servers[index].run);
  session.set_catalog_stamp(view->servers[index].catalog_stamp);
}

StatusOr<std::vector<Standing>> Cluster::Greet(std::span<const Evidence> evidence) {
  std::vector<v1::HelloRequest> requests(count());
  std::vector<v1::HelloReply> replies(count());
  std::vector<Call> calls;
  for (size_t i = 0; i < count(); ++i) {
    for (const Receipt receipt : evidence[i].receipts)
      ToProto(receipt, *requests[i].add_receipts());
    requests[i].mutable_sequences_by_writer()->insert(evidence[i].witnesses.begin(),
                                                      evidence[i].witnesses.end());
    FillSession(i, nullptr, *requests[i].mutable_session());
    calls.push_back(HelloCall(server(i), requests[i], replies[i]));
  }
  RETURN_IF_ERROR(Run(calls));

  std::vector<Standing> standings;
  for (size_t i = 0; i < count(); ++i) {
    ASSIGN_OR_RETURN(standings.emplace_back(), ParseStanding(replies[i].standing()));
  }
  return standings;
}

StatusOr<std::vector<PhaseReply>> Cluster::RunPhase(const View& view,
                                                    std::vector<PhaseRequest> requests) {
  std::vector<v1::StepRequest> sent(requests.size());
  std::vector<v1::StepReply> received(requests.size());
  std::vector<Call> calls;
  for (size_t i = 0; i < requests.size(); ++i) {
    sent[i].set_job(requests[i].job);
    sent[i].set_step(requests[i].phase);
    sent[i].set_action(static_cast<v1::StepRequest::Action>(requests[i].action));
    if (const auto command = std::exchange(requests[i].command, std::nullopt))
      ToProto(*command, *sent[i].mutable_command());
    calls.push_back(PlainCall(requests[i].server, &view, "Step", sent[i], received[i]));
  }
  RETURN_IF_ERROR(requests[0].action == PhaseRequest::Action::kRun
                      ? Run(calls)
                      : RunCalls(calls, std::min(timeout_, kBriefTimeout), IfRecovering::kFail));

  std::vector<PhaseReply> replies(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    replies[i].rows_done = received[i].rows_done();
    if (const auto& message = received[i].message(); message.has_receipt())
      view.receipts[requests[i].server]->Keep(FromProto(message.receipt()),
                                              received[i].without_etcd());
    if (received[i].has_message()) replies[i].message = FromProto(received[i].message());
  }
  return replies;
}

RecoveryNews Cluster::recovery_news() const {
  RecoveryNews all;
  for (const auto& server : servers_) {
    const RecoveryNews one = server->recovery().news();
    all = {std::max(all.advanced_at, one.advanced_at), std::max(all.recoveries, one.recoveries)};
  }
  return all;
}

void Cluster::ProbeRecoveries() const {
  const v1::HelloRequest request;
  v1::HelloReply unused;
  std::vector<Call> calls;
  calls.reserve(count());
  for (const auto& server : servers_) calls.push_back(HelloCall(*server, request, unused));
  // Each connection records the recovery reports. Errors are left to the calls that need the
  // server.
  RunCalls(calls, kProbeTimeout, IfRecovering::kFail).IgnoreError();
}

}  // namespace sparsekv
