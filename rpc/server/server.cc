// Connects the handlers to gRPC's synchronous server. There a call runs on the thread that received
// it, which gives the lowest latency and lets the handler block on the disk.
#include "sparsekv/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/support/method_handler.h>

#include <functional>
#include <list>
#include <shared_mutex>

#include "base/logging.h"
#include "base/system_limits.h"
#include "rpc/replica/replica.h"
#include "rpc/server/await_service.h"
#include "rpc/server/early_server.h"
#include "rpc/server/exchange.h"
#include "rpc/server/health_port.h"
#include "rpc/wire/addresses.h"
#include "rpc/wire/misdirected.h"
#include "rpc/wire/security.h"

namespace sparsekv {
namespace {

using grpc::ByteBuffer;
using grpc::ServerContext;

constexpr int kMaxThreads = 512;
constexpr int kMaxIdleThreads = 32;
constexpr std::chrono::seconds kDrainTime{10};
constexpr std::chrono::milliseconds kLastReplyTime{100};
constexpr std::chrono::hours kLongestStream{24};
constexpr size_t kMinBytesInFlight = 32 * kMiB;
// For names and sections beside a message's keys and values.
constexpr size_t kMessageSlackBytes = 4 * kMiB;

Status CheckStreamEnds(const ServerContext& context) {
  if (context.deadline() <= std::chrono::system_clock::now() + kLongestStream) return OkStatus();
  return InvalidArgument("a stream needs a deadline within {} hours", kLongestStream.count());
}

std::string TokenOf(const ServerContext& context) {
  const auto header = context.client_metadata().find(kTokenHeader);
  if (header == context.client_metadata().end()) return "";
  return std::string(TokenIn({header->second.data(), header->second.size()}));
}

// Registers its methods as generated code would, but on raw buffers.
class Service final : public grpc::Service {
 public:
  Service(const Readiness& readiness, TokenRules tokens, size_t max_idle_stream_bytes)
      : readiness_(readiness), tokens_(std::move(tokens)), exchanges_(max_idle_stream_bytes) {
    AddRaw("Hello", &Service::Hello);
    AddUnary("Create", &Handlers::Create);
    AddUnary("Drop", &Handlers::Drop);
    AddUnary("Stats", &Handlers::Stats);
    AddUnary("Read", &Handlers::Read);
    AddUnary("Show", &Handlers::Show);
    AddUnary("Write", &Handlers::Write);
    AddUnary("Prefetch", &Handlers::Prefetch);
    AddUnary("Scan", &Handlers::Scan);
    AddUnary("Step", &Handlers::Step);
    AddUnary("Meet", &Handlers::Meet);
    Add("WriteStream", grpc::internal::RpcMethod::CLIENT_STREAMING,
        new grpc::internal::ClientStreamingHandler<Service, ByteBuffer, ByteBuffer>(
            &Service::WriteStream, this));
    Add("Exchange", grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<Service, ByteBuffer, ByteBuffer>(
            &Service::Exchange, this));
    AddForReplica<v1::PingMessage>("Ping", [](Replica& replica, const auto& ping, const Chain&) {
      return replica.Ping(ping);
    });
    AddForReplica<v1::ManageRequest>("Manage",
                                     [](Replica& replica, const auto& request, const Chain&) {
                                       return replica.Manage(request);
                                     });
    AddForReplica<v1::MoveRequest>("Move", std::mem_fn(&Replica::Move));
    Add("Copy", grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<Service, ByteBuffer, ByteBuffer>(&Service::Copy,
                                                                                  this));
  }

  // `metrics` must outlive every RPC.
  void ReportTo(ServerMetrics& metrics) { metrics_ = &metrics; }

  // Tells new calls to retry, and waits for those in progress. gRPC's own draining would also wait
  // for idle clients, which take seconds to notice.
  void Drain() {
    draining_ = true;
    const std::unique_lock idle(calls_, std::chrono::system_clock::now() + kDrainTime);
  }

 private:
  using Handle = Exchanges::Handle;

  Handlers::Reply Run(std::string_view method, Handle handle, Handlers& handlers) {
    const std::shared_lock in_progress(calls_);
    try {
      return handlers.Run(method, handle);
    } catch (const std::bad_alloc&) {
      return ResourceExhausted("the server has no memory for this request");
    } catch (const std::exception& error) {
      // gRPC will catch the exception and fail the call, but does not log its message.
      LogMessage(LogLevel::kError, fmt::format("a call of {} failed: {}", method, error.what()));
      throw;
    }
  }

  Handlers::Reply RunAndCount(std::string_view method, Handle handle, Handlers& handlers) {
    const auto start = std::chrono::steady_clock::now();
    Handlers::Reply reply =
        draining_ ? Unavailable("the server is stopping") : Run(method, handle, handlers);
    if (ServerMetrics* metrics = metrics_)
      metrics->NoteCall(method, reply.status().code(), std::chrono::steady_clock::now() - start);
    return reply;
  }

  grpc::Status Answer(std::string_view method, ServerContext& context, ByteBuffer& out,
                      Handle handle) {
    const std::shared_ptr<Handlers> handlers = readiness_.handlers();
    if (!handlers) return Refusal(context, NotReady(context, readiness_));
    Handlers::Reply reply = RunAndCount(method, handle, *handlers);
    if (!reply.ok()) return Refusal(context, reply.status());
    out.Swap(&*reply);
    return grpc::Status::OK;
  }

  void Add(std::string_view name, grpc::internal::RpcMethod::RpcType type,
           grpc::internal::MethodHandler* handler) {
    const std::string& path = paths_.emplace_back(fmt::format("{}{}", kMethodPrefix, name));
    AddMethod(new grpc::internal::RpcServiceMethod(path.c_str(), type, handler));
  }

  using Method = Handlers::Reply (Handlers::*)(const Incoming&);
  using RawMethod =
      std::function<grpc::Status(Service*, ServerContext*, const ByteBuffer*, ByteBuffer*)>;

  void AddRaw(std::string_view name, const RawMethod& method) {
    Add(name, grpc::internal::RpcMethod::NORMAL_RPC,
        new grpc::internal::RpcMethodHandler<Service, ByteBuffer, ByteBuffer>(method, this));
  }

  void AddUnary(std::string_view name, Method method) {
    AddRaw(name, [name, method](Service* self, ServerContext* context, const ByteBuffer* request,
                                ByteBuffer* reply) {
      return self->AnswerUnary(name, method, *context, *request, *reply);
    });
  }

  grpc::Status AnswerUnary(std::string_view name, Method method, ServerContext& context,
                           const ByteBuffer& request, ByteBuffer& reply) {
    const Incoming message{request, context.deadline(), [&context] { return context.peer(); }};
    return Answer(name, context, reply,
                  [&](Handlers& handlers) { return std::invoke(method, handlers, message); });
  }

  grpc::Status Hello(ServerContext* context, const ByteBuffer* request, ByteBuffer* reply) {
    Replica* const replica = readiness_.replica();
    v1::HelloRequest hello;
    if (replica == nullptr || !Unpack(*request, hello, kKiB).ok() || !hello.has_locate())
      return AnswerUnary("Hello", &Handlers::Hello, *context, *request, *reply);
    if (hello.locate().has_stand_in_for() && tokens_.AccessOf(TokenOf(*context)) != Access::kAll)
      return Refusal(*context, OnlyReads());
    *reply = Pack(replica->Locate(hello.locate()));
    return grpc::Status::OK;
  }

  static grpc::Status NoReplica(ServerContext& context) {
    return Refusal(context, Unavailable("this server has not joined a cluster under etcd"));
  }

  // `handle` takes the replica, the request and its values.
  template <typename Request, typename Handler>
  void AddForReplica(std::string_view name, Handler handle) {
    AddRaw(name, [handle](Service* self, ServerContext* context, const ByteBuffer* message,
                          ByteBuffer* reply) {
      Replica* const replica = self->readiness_.replica();
      if (replica == nullptr) return NoReplica(*context);
      Request request;
      const StatusOr<Payload> payload = Unpack(*message, request, kMiB);
      if (!payload.ok()) return Refusal(*context, payload.status());
      const auto answer = handle(*replica, request, payload->values);
      if (!answer.ok()) return Refusal(*context, answer.status());
      *reply = Pack(*answer);
      return grpc::Status::OK;
    });
  }

  grpc::Status Copy(ServerContext* context, Replica::CopyStream* stream) {
    Replica* const replica = readiness_.replica();
    if (replica == nullptr) return NoReplica(*context);
    const Status ended = replica->Copy(*context, *stream);
    return ended.ok() ? grpc::Status::OK : Refusal(*context, ended);
  }

  grpc::Status WriteStream(ServerContext* context, grpc::ServerReader<ByteBuffer>* stream,
                           ByteBuffer* reply) {
    return Answer("WriteStream", *context, *reply, [&](Handlers& handlers) -> Handlers::Reply {
      RETURN_IF_ERROR(CheckStreamEnds(*context));
      ByteBuffer first;
      if (!stream->Read(&first)) return InvalidArgument("the stream has no messages");
      return handlers.WriteStream({first, context->deadline()},
                                  [&](ByteBuffer& message) { return stream->Read(&message); });
    });
  }

  grpc::Status Exchange(ServerContext* context, Exchanges::Stream* stream) {
    if (!readiness_.handlers()) return Refusal(*context, NotReady(*context, readiness_));
    Status status = CheckStreamEnds(*context);
    const std::string token = TokenOf(*context);
    const auto dispatch = [&](std::string_view method, Handle handle) -> Handlers::Reply {
      const Access access = tokens_.AccessOf(token);
      // This ends the stream. The client's next call shows the token that it has by now.
      if (access == Access::kNone) return Misdirected("the token has been withdrawn");
      if (access == Access::kRead && method != "Read" && method != "Prefetch") return OnlyReads();
      const std::shared_ptr<Handlers> handlers = readiness_.handlers();
      return handlers ? RunAndCount(method, handle, *handlers) : Misdirected("it is no primary");
    };
    if (status.ok()) status = exchanges_.Serve(*context, *stream, dispatch);
    return status.ok() ? grpc::Status::OK : Refusal(*context, status);
  }

  const Readiness& readiness_;
  const TokenRules tokens_;
  Exchanges exchanges_;
  std::atomic<ServerMetrics*> metrics_ = nullptr;
  std::atomic<bool> draining_ = false;
  // Guards no field. Each call in progress holds it shared, so Drain can wait for them by locking
  // it.
  std::shared_timed_mutex calls_;
  std::list<std::string> paths_;  // gRPC keeps pointers to them.
};

class GrpcServer final : public EarlyServer {
 public:
  GrpcServer(Options options, ServerSecrets secrets, Path save_root)
      : options_(std::move(options)),
        secrets_(std::move(secrets)),
        save_root_(std::move(save_root)) {}

  ~GrpcServer() override { LogIfError(GrpcServer::Stop(), "the store did not close cleanly"); }

  Status Stop() override {
    if (std::exchange(stopped_, true)) return OkStatus();
    readiness_->SetCheck(nullptr);
    // Stop the jobs before draining, since a write in progress may be waiting for one.
    if (const auto handlers = readiness_->handlers()) handlers->StopJobs();
    service_.Drain();
    if (await_service_) await_service_->Drain();
    const Status closed = replica_ ? replica_->Stop() : OkStatus();
    listener_.reset();
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + kLastReplyTime);
    if (await_service_) await_service_->Stop();
    server_.reset();
    // The progress callback may keep readiness_ for longer than the store lives.
    readiness_->SetHandlers(nullptr);
    return closed;
  }

  Status Open() {
    const size_t message_bytes =
        std::min<size_t>(kMaxMessageBytes, options_.in_flight_bytes + kMessageSlackBytes);
    // gRPC buffers a message before we see it. Past its quota it cancels calls, and clients retry.
    grpc::ResourceQuota quota;
    quota.SetMaxThreads(kMaxThreads).Resize(2 * options_.in_flight_bytes);
    grpc::ServerBuilder builder;
    ASSIGN_OR_RETURN(listener_, Listener::Add(builder, options_, secrets_, MaxConnections()));
    await_service_ = AwaitService::Add(builder, *readiness_);
    builder.RegisterService(&service_)
        .RegisterService(&health_)
        .SetResourceQuota(quota)
        .SetMaxReceiveMessageSize(static_cast<int>(message_bytes))
        .SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kMaxIdleThreads)
        .AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1)
        .AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, kKeepaliveMs / 2)
        .AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0)
        .AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kMaxFrameBytes);
    server_ = builder.BuildAndStart();
    if (!server_) return IoError("gRPC could not start a server");
    await_service_->Start();
    address_ = UnixPathOf(options_.listen)
                   ? options_.listen
                   : fmt::format("{}:{}", HostOf(options_.listen), listener_->port());
    listener_->Start();
    if (options_.health.empty()) return OkStatus();
    auto health_port = HealthPort::Open(options_.health, is_ready());
    RETURN_IF_ERROR(WithContext(health_port.status(), "the health port"));
    health_port_ = *std::move(health_port);
    return OkStatus();
  }

  RecoveryCallback progress_callback() override {
    return [readiness = readiness_](RecoveryProgress progress) { readiness->Note(progress); };
  }

  Status Serve(Engine& store) override {
    RETURN_IF_ERROR(StartMetrics(&store));
    RETURN_IF_ERROR(TakeCalls(store, nullptr, nullptr));
    readiness_->SetCheck([&store] {
      const std::optional<SaveFollower::Ages> ages = store.follower_ages();
      return !ages || ages->since_switch.has_value();
    });
    return OkStatus();
  }

  Status JoinCluster(const ReplicaOptions& options) override {
    const auto serve = [this](const std::shared_ptr<Primary>& primary, GroupHost* earlier) {
      return TakeCalls(primary->store(), primary, earlier);
    };
    const auto withdraw = [this]() -> std::shared_ptr<GroupHost> {
      const std::shared_ptr<Handlers> handlers = readiness_->SetHandlers(nullptr);
      if (!handlers) return nullptr;
      handlers->StopJobs();
      handlers->groups()->EndWaits(/*all=*/true);
      return handlers->groups();
    };
    ASSIGN_OR_RETURN(replica_, Replica::Join(options, options_, secrets_.tokens.for_all, address_,
                                             {serve, withdraw}));
    readiness_->SetReplica(*replica_);
    RETURN_IF_ERROR(StartMetrics(nullptr));
    readiness_->SetCheck([this] { return replica_->IsReady(); });
    return OkStatus();
  }

  const std::string& address() const override { return address_; }
  std::string metrics_address() const override { return metrics_ ? metrics_->address() : ""; }
  std::string health_address() const override {
    return health_port_ ? health_port_->address() : "";
  }

 private:
  std::function<bool()> is_ready() const {
    return std::bind_front(&Readiness::IsReady, readiness_);
  }

  Status StartMetrics(Engine* store) {
    if (options_.metrics.empty()) return OkStatus();
    ASSIGN_OR_RETURN(metrics_, ServerMetrics::Start({store, replica_.get(), key_counts_}, options_,
                                                    secrets_.tokens));
    service_.ReportTo(*metrics_);
    return OkStatus();
  }

  Status TakeCalls(Engine& store, std::shared_ptr<Primary> primary, GroupHost* earlier) {
    ASSIGN_OR_RETURN(auto groups, GroupHost::Of(store));
    if (earlier != nullptr) groups->TakeOver(*earlier);
    readiness_->SetHandlers(std::make_shared<Handlers>(store, std::move(primary), std::move(groups),
                                                       save_root_, options_.in_flight_bytes,
                                                       key_counts_));
    return OkStatus();
  }

  const Options options_;
  const ServerSecrets secrets_;
  const Path save_root_;
  const std::shared_ptr<Readiness> readiness_ = std::make_shared<Readiness>();
  bool stopped_ = false;
  KeyCounts key_counts_;
  std::unique_ptr<Replica> replica_;
  std::unique_ptr<ServerMetrics> metrics_;
  Service service_{*readiness_, secrets_.tokens, options_.in_flight_bytes / 4};
  HealthService health_{is_ready()};
  std::unique_ptr<HealthPort> health_port_;
  std::unique_ptr<AwaitService> await_service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Listener> listener_;
  std::string address_;
};

}  // namespace

StatusOr<std::unique_ptr<EarlyServer>> EarlyServer::Listen(const Options& options) {
  RETURN_IF_ERROR(CheckExposure(options.listen, options));
  if (!options.metrics.empty()) RETURN_IF_ERROR(ServerMetrics::Check(options));
  const StatusOr<Path> save_root = NormalSavePath(options.save_root);
  RETURN_IF_ERROR(WithContext(save_root.status(), "the save root"));
  if (options.in_flight_bytes < kMinBytesInFlight || options.in_flight_bytes > 1024 * kGiB)
    return InvalidArgument("the bytes in flight must be from {} MiB to 1 TiB",
                           kMinBytesInFlight / kMiB);
  ASSIGN_OR_RETURN(ServerSecrets secrets, ServerSecrets::Of(options));
  DisableDeadlockDetection();
  // gRPC keeps its plugins for the whole process.
  static std::once_flag once;
  std::call_once(once, grpc::reflection::InitProtoReflectionServerBuilderPlugin);
  auto server = std::make_unique<GrpcServer>(options, std::move(secrets), *save_root);
  RETURN_IF_ERROR(server->Open());
  return server;
}

void LogGrpcsMessages() {
// Later versions log through Abseil, and have neither this macro nor the function.
#ifdef GPR_ERROR
  gpr_set_log_function([](gpr_log_func_args* entry) {
    LogMessage(LogLevel::kWarning, fmt::format("gRPC: {}", entry->message));
  });
#endif
}

StatusOr<std::unique_ptr<Server>> Server::Start(LargeScaleKV& store, const Options& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<EarlyServer> server, EarlyServer::Listen(options));
  RETURN_IF_ERROR(server->Serve(static_cast<Engine&>(store)));
  return server;
}

}  // namespace sparsekv
