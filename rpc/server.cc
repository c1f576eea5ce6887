// Binds the handlers to gRPC's synchronous server: a call runs on the thread that polled for it,
// which has the least latency, and may block on the disk.
#include "sparsekv/server.h"

#include <grpcpp/grpcpp.h>
#include <grpcpp/support/method_handler.h>

#include <functional>
#include <list>
#include <shared_mutex>

#include "rpc/handlers.h"

namespace sparsekv {
namespace {

using grpc::ByteBuffer;
using grpc::ServerContext;

constexpr int kMaxThreads = 512;
constexpr int kMaxIdleThreads = 32;
constexpr std::chrono::seconds kDrainTime{10};
constexpr std::chrono::milliseconds kLastReplyTime{100};
constexpr std::chrono::hours kLongestStream{24};
// Clients refuse trailers above 8 KiB, and a byte may take three to send.
constexpr size_t kMaxErrorBytes = 2500;

// Registers its methods as generated code would, but on raw buffers.
class Service final : public grpc::Service {
 public:
  explicit Service(Handlers& handlers) : handlers_(handlers) {
    AddUnary("Hello", &Handlers::Hello);
    AddUnary("Create", &Handlers::Create);
    AddUnary("Drop", &Handlers::Drop);
    AddUnary("Stats", &Handlers::Stats);
    AddUnary("Read", &Handlers::Read);
    AddUnary("Write", &Handlers::Write);
    AddUnary("Prefetch", &Handlers::Prefetch);
    AddUnary("Scan", &Handlers::Scan);
    AddUnary("Step", &Handlers::Step);
    Add("WriteStream", grpc::internal::RpcMethod::CLIENT_STREAMING,
        new grpc::internal::ClientStreamingHandler<Service, ByteBuffer, ByteBuffer>(
            &Service::WriteStream, this));
  }

  // Tells new calls to retry, and waits for those in progress. gRPC's own draining would also wait
  // for idle clients, which take seconds to notice.
  void Drain() {
    draining_ = true;
    const std::unique_lock idle(calls_, std::chrono::system_clock::now() + kDrainTime);
  }

 private:
  Handlers::Reply Run(absl::FunctionRef<Handlers::Reply()> handle) {
    const std::shared_lock in_progress(calls_);
    try {
      return handle();
    } catch (const std::bad_alloc&) {
      return ResourceExhausted("the server has no memory for this request");
    }
  }

  grpc::Status Answer(ServerContext& context, ByteBuffer& out,
                      absl::FunctionRef<Handlers::Reply()> handle) {
    Handlers::Reply reply = draining_ ? Unavailable("the server is stopping") : Run(handle);
    if (reply.ok()) {
      out.Swap(&*reply);
      return grpc::Status::OK;
    }
    context.AddTrailingMetadata(kOwnErrorTrailer, "1");
    return {static_cast<grpc::StatusCode>(reply.status().code()),
            std::string(MessageOf(reply.status()).substr(0, kMaxErrorBytes))};
  }

  void Add(std::string_view name, grpc::internal::RpcMethod::RpcType type,
           grpc::internal::MethodHandler* handler) {
    const std::string& path = paths_.emplace_back(fmt::format("{}{}", kMethodPrefix, name));
    AddMethod(new grpc::internal::RpcServiceMethod(path.c_str(), type, handler));
  }

  void AddUnary(std::string_view name, Handlers::Reply (Handlers::*method)(const Incoming&)) {
    const auto run = [method](Service* self, ServerContext* context, const ByteBuffer* request,
                              ByteBuffer* reply) {
      const Incoming message{*request, context->deadline()};
      Handlers& handlers = self->handlers_;
      return self->Answer(*context, *reply, [&] { return std::invoke(method, handlers, message); });
    };
    Add(name, grpc::internal::RpcMethod::NORMAL_RPC,
        new grpc::internal::RpcMethodHandler<Service, ByteBuffer, ByteBuffer>(run, this));
  }

  grpc::Status WriteStream(ServerContext* context, grpc::ServerReader<ByteBuffer>* stream,
                           ByteBuffer* reply) {
    return Answer(*context, *reply, [&]() -> Handlers::Reply {
      if (context->deadline() > std::chrono::system_clock::now() + kLongestStream) {
        return InvalidArgument("a stream needs a deadline within {} hours", kLongestStream.count());
      }
      ByteBuffer first;
      if (!stream->Read(&first)) return InvalidArgument("the stream has no messages");
      return handlers_.WriteStream({first, context->deadline()},
                                   [&](ByteBuffer& message) { return stream->Read(&message); });
    });
  }

  Handlers& handlers_;
  std::atomic<bool> draining_ = false;
  std::shared_timed_mutex calls_;  // Each call in progress shares it.
  std::list<std::string> paths_;   // gRPC keeps pointers to them.
};

class GrpcServer final : public Server {
 public:
  GrpcServer(Engine& engine, const Path& save_root) : handlers_(engine, save_root) {}

  ~GrpcServer() override {
    // A write may be waiting for a job.
    handlers_.StopJobs();
    service_.Drain();
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + kLastReplyTime);
  }

  Status Listen(const std::string& address) {
    if (!PortOf(address).has_value())
      return InvalidArgument("cannot listen on \"{}\": it is not HOST:PORT", address);
    grpc::ResourceQuota quota;
    quota.SetMaxThreads(kMaxThreads);
    int port = 0;
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port)
        .RegisterService(&service_)
        .SetResourceQuota(quota)
        .SetMaxReceiveMessageSize(kMaxMessageBytes)
        .SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kMaxIdleThreads)
        // By default a second server would share the port, and take half of the clients.
        .AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0)
        .AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1)
        .AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, kKeepaliveMs / 2)
        .AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0)
        .AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kMaxFrameBytes);
    server_ = builder.BuildAndStart();
    if (!server_ || port == 0)
      return Unavailable(
          "cannot listen on {}: the port is in use, or the address is not this machine's", address);
    address_ = fmt::format("{}:{}", address.substr(0, address.rfind(':')), port);
    return OkStatus();
  }

  const std::string& address() const override { return address_; }

 private:
  Handlers handlers_;
  Service service_{handlers_};
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
};

}  // namespace

StatusOr<std::unique_ptr<Server>> Server::Start(LargeScaleKV& store, const Options& options) {
  std::error_code error;
  const Path save_root =
      std::filesystem::weakly_canonical(std::filesystem::absolute(options.save_root, error), error);
  if (error) return IoError("the save root {}: {}", options.save_root, error.message());
  DisableDeadlockDetection();
  auto server = std::make_unique<GrpcServer>(static_cast<Engine&>(store), save_root);
  RETURN_IF_ERROR(server->Listen(options.listen));
  return server;
}

}  // namespace sparsekv
