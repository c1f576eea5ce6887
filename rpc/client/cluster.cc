#include "rpc/client/cluster.h"

#include <algorithm>

#include "base/hash.h"
#include "rpc/wire/addresses.h"
#include "rpc/wire/security.h"

namespace sparsekv {
namespace {

using Connections = std::vector<std::unique_ptr<Connection>>;

// A job that is not told to end expires by itself, so do not wait long for a server that is down.
constexpr std::chrono::milliseconds kEndJobTimeout{2000};
constexpr std::chrono::milliseconds kProbeTimeout{250};

StatusOr<Connections> OpenAll(std::string_view addresses, const Client::Options& options) {
  ASSIGN_OR_RETURN(const std::vector<std::string> each, SplitAddresses(addresses));
  ASSIGN_OR_RETURN(const auto credentials, CredentialsFor(options));
  Connections servers;
  for (const std::string& address : each)
    servers.push_back(std::make_unique<Connection>(address, credentials, options.token));
  return servers;
}

Status TakeHello(Connection& server, const grpc::ByteBuffer& message) {
  v1::HelloReply hello;
  RETURN_IF_ERROR(Unpack(message, hello).status());
  if (hello.protocol_version() < kProtocolVersion) {
    return FailedPrecondition("it speaks version {} of the protocol, and this client version {}",
                              hello.protocol_version(), kProtocolVersion);
  }
  server.SetIdentity(hello);
  return OkStatus();
}

}  // namespace

StatusOr<std::unique_ptr<Cluster>> Cluster::Connect(std::string_view addresses,
                                                    const Client::Options& options) {
  ASSIGN_OR_RETURN(Connections servers, OpenAll(addresses, options));
  std::vector<Call> calls;
  for (const auto& server : servers) {
    calls.push_back(
        {server.get(), "Hello", [](size_t, bool) { return Pack(v1::HelloRequest()); },
         [&server](const grpc::ByteBuffer& message) { return TakeHello(*server, message); }});
  }
  RETURN_IF_ERROR(RunCalls(calls, options.timeout));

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
  return std::make_unique<Cluster>(std::move(servers), options.timeout);
}

StatusOr<std::unique_ptr<Cluster>> Cluster::ForProbing(std::string_view addresses,
                                                       const Client::Options& options) {
  ASSIGN_OR_RETURN(Connections servers, OpenAll(addresses, options));
  return std::make_unique<Cluster>(std::move(servers), options.timeout);
}

Status Cluster::GreetAll(std::chrono::milliseconds timeout, IfRecovering if_recovering) const {
  std::vector<Call> calls;
  calls.reserve(servers_.size());
  for (const auto& server : servers_) {
    calls.push_back({server.get(), "Hello", [](size_t, bool) { return Pack(v1::HelloRequest()); },
                     [](const grpc::ByteBuffer&) { return OkStatus(); }});
  }
  return RunCalls(calls, timeout, if_recovering);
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
  // Each connection records the recovery reports. Errors are left to the calls that need the
  // server.
  GreetAll(kProbeTimeout, IfRecovering::kFail).IgnoreError();
}

Cluster::Writer Cluster::TakeWriter() {
  const MutexLock lock(mutex_);
  if (idle_writers_.empty()) return {RandomId(), 1};
  const Writer writer = idle_writers_.back();
  idle_writers_.pop_back();
  return writer;
}

Status Cluster::RunChanges(std::span<const Change> changes, std::optional<Store::WriteId> id) {
  const Writer writer = id ? *id : TakeWriter();
  std::vector<Call> calls;
  for (const Change& change : changes) {
    Connection& connection = server(change.server);
    const auto message = [&change, &connection, writer, known = connection.known_position()](
                             size_t index, bool retry) {
      v1::Session session;
      connection.FillSession(session);
      session.set_writer(writer.writer);
      session.set_sequence(writer.sequence);
      session.set_retry(retry);
      session.set_known_position(known);
      return change.message(index, session);
    };
    const auto keep_receipt = [&connection](const grpc::ByteBuffer& reply) -> Status {
      v1::WriteReply parsed;
      RETURN_IF_ERROR(Unpack(reply, parsed).status());
      connection.KeepReceipt(FromProto(parsed.receipt()));
      return OkStatus();
    };
    calls.push_back({&connection, change.method, message, keep_receipt, change.messages});
  }
  const Status status = Run(calls);
  if (!status.ok() && std::ranges::any_of(calls, &Call::may_have_run)) {
    // The write may still arrive, so its writer is never used again.
    return {status.code(),
            fmt::format("{}; the write may have {}", MessageOf(status),
                        calls.size() > 1 ? "reached only some servers" : "been applied")};
  }
  const MutexLock lock(mutex_);
  if (!id) idle_writers_.push_back({writer.writer, writer.sequence + 1});
  return status;
}

StatusOr<std::vector<PhaseReply>> Cluster::RunPhase(std::vector<PhaseRequest> requests,
                                                    bool accept_loss) {
  // Before a job's first phase, wait until all servers are up. Otherwise the job could expire on
  // the healthy servers while another one recovers.
  if (requests.size() > 1 && requests[0].phase == 0 && requests[0].command)
    RETURN_IF_ERROR(GreetAll(timeout_, IfRecovering::kWait));
  std::vector<v1::StepRequest> sent(requests.size());
  std::vector<v1::StepReply> received(requests.size());
  std::vector<Call> calls;
  for (size_t i = 0; i < requests.size(); ++i) {
    sent[i].set_job(requests[i].job);
    sent[i].set_step(requests[i].phase);
    sent[i].set_action(static_cast<v1::StepRequest::Action>(requests[i].action));
    if (const auto& command = requests[i].command) ToProto(*command, *sent[i].mutable_command());
    calls.push_back(PlainCall(i, "Step", sent[i], received[i], !accept_loss));
  }
  const bool ending = requests[0].action == PhaseRequest::Action::kEnd;
  RETURN_IF_ERROR(ending ? RunCalls(calls, std::min(timeout_, kEndJobTimeout), IfRecovering::kFail)
                         : Run(calls));

  std::vector<PhaseReply> replies(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    replies[i].rows_done = received[i].rows_done();
    if (!received[i].has_message()) continue;
    const auto& receipt = replies[i].message.emplace(FromProto(received[i].message())).receipt;
    if (receipt && accept_loss) server(i).ResetReceipts(*receipt);
    if (receipt && !accept_loss) server(i).KeepReceipt(*receipt);
  }
  return replies;
}

}  // namespace sparsekv
