#include "rpc/server/health_service.h"

#include <absl/cleanup/cleanup.h>
#include <google/protobuf/wrappers.pb.h>
#include <grpcpp/support/method_handler.h>

#include <thread>

#include "rpc/wire/wire.h"

namespace sparsekv {
namespace {

using grpc::ByteBuffer;
using grpc::internal::RpcMethod;
using grpc::internal::RpcServiceMethod;

// Each holds one of the server's threads.
constexpr int kMaxWatchers = 128;
constexpr std::chrono::milliseconds kWatchInterval{100};

}  // namespace

HealthService::HealthService(std::function<bool()> is_ready) : is_ready_(std::move(is_ready)) {
  AddMethod(new RpcServiceMethod(
      "/grpc.health.v1.Health/Check", RpcMethod::NORMAL_RPC,
      new grpc::internal::RpcMethodHandler<HealthService, ByteBuffer, ByteBuffer>(
          &HealthService::Check, this)));
  AddMethod(new RpcServiceMethod(
      "/grpc.health.v1.Health/Watch", RpcMethod::SERVER_STREAMING,
      new grpc::internal::ServerStreamingHandler<HealthService, ByteBuffer, ByteBuffer>(
          &HealthService::Watch, this)));
}

// The request and the reply have one field each, and so the bytes of protobuf's wrappers.
HealthService::Health HealthService::HealthOf(const ByteBuffer& request) const {
  google::protobuf::BytesValue service;
  if (!Unpack(request, service, kKiB).ok()) return Health::kServiceUnknown;
  if (service.value() == "liveness") return Health::kServing;
  const std::string_view ours = kMethodPrefix.substr(1, kMethodPrefix.size() - 2);
  if (!service.value().empty() && service.value() != ours) return Health::kServiceUnknown;
  return is_ready_() ? Health::kServing : Health::kNotServing;
}

ByteBuffer HealthService::Reply(Health health) {
  google::protobuf::Int32Value status;
  status.set_value(static_cast<int>(health));
  return Pack(status);
}

grpc::Status HealthService::Check(grpc::ServerContext* /*context*/, const ByteBuffer* request,
                                  ByteBuffer* reply) {
  const Health health = HealthOf(*request);
  if (health == Health::kServiceUnknown) return {grpc::NOT_FOUND, "service name unknown"};
  *reply = Reply(health);
  return grpc::Status::OK;
}

grpc::Status HealthService::Watch(grpc::ServerContext* context, const ByteBuffer* request,
                                  grpc::ServerWriter<ByteBuffer>* writer) {
  const absl::Cleanup leave = [this] { --watchers_; };
  if (++watchers_ > kMaxWatchers)
    return {grpc::RESOURCE_EXHAUSTED, fmt::format("the server has {} watchers", kMaxWatchers)};
  // Anyone may watch, so nobody may have a large request kept in memory.
  if (request->Length() > kKiB) return {grpc::INVALID_ARGUMENT, "the service's name is too long"};
  for (std::optional<Health> told; !context->IsCancelled();) {
    const Health now = HealthOf(*request);
    if (std::exchange(told, now) != now) writer->Write(Reply(now));
    std::this_thread::sleep_for(kWatchInterval);
  }
  return grpc::Status::CANCELLED;
}

}  // namespace sparsekv
