#include "rpc/server/health_service.h"

#include <google/protobuf/wrappers.pb.h>
#include <grpcpp/support/method_handler.h>

#include "rpc/wire/wire.h"

namespace sparsekv {
namespace {

using grpc::ByteBuffer;
using grpc::internal::RpcMethod;
using grpc::internal::RpcServiceMethod;

// Each holds one of the server's threads.
constexpr int kMaxWatchers = 128;
constexpr std::chrono::milliseconds kCancelCheckInterval{100};

// The request and the reply have one field each, and so the bytes of protobuf's wrappers.
enum class Health : uint8_t { kServing = 1, kNotServing = 2, kServiceUnknown = 3 };

bool NamesOurService(const ByteBuffer& request) {
  google::protobuf::BytesValue service;
  const std::string_view ours = kMethodPrefix.substr(1, kMethodPrefix.size() - 2);
  return Unpack(request, service, kKiB).ok() &&
         (service.value().empty() || service.value() == ours);
}

ByteBuffer Reply(Health health) {
  google::protobuf::Int32Value status;
  status.set_value(static_cast<int>(health));
  return Pack(status);
}

}  // namespace

HealthService::HealthService() {
  AddMethod(new RpcServiceMethod(
      "/grpc.health.v1.Health/Check", RpcMethod::NORMAL_RPC,
      new grpc::internal::RpcMethodHandler<HealthService, ByteBuffer, ByteBuffer>(
          &HealthService::Check, this)));
  AddMethod(new RpcServiceMethod(
      "/grpc.health.v1.Health/Watch", RpcMethod::SERVER_STREAMING,
      new grpc::internal::ServerStreamingHandler<HealthService, ByteBuffer, ByteBuffer>(
          &HealthService::Watch, this)));
}

void HealthService::SetServing(bool serving) {
  const MutexLock lock(mutex_);
  serving_ = serving;
  changed_.notify_all();
}

grpc::Status HealthService::Check(grpc::ServerContext* /*context*/, const ByteBuffer* request,
                                  ByteBuffer* reply) {
  if (!NamesOurService(*request)) return {grpc::NOT_FOUND, "service name unknown"};
  const MutexLock lock(mutex_);
  *reply = Reply(serving_ ? Health::kServing : Health::kNotServing);
  return grpc::Status::OK;
}

grpc::Status HealthService::Watch(grpc::ServerContext* context, const ByteBuffer* request,
                                  grpc::ServerWriter<ByteBuffer>* writer) {
  const bool known = NamesOurService(*request);
  MutexLock lock(mutex_);
  if (watchers_ == kMaxWatchers)
    return {grpc::RESOURCE_EXHAUSTED, fmt::format("the server has {} watchers", kMaxWatchers)};
  ++watchers_;
  for (std::optional<Health> told; !context->IsCancelled();) {
    const Health now = !known     ? Health::kServiceUnknown
                       : serving_ ? Health::kServing
                                  : Health::kNotServing;
    if (std::exchange(told, now) == now) {
      changed_.wait_for(lock, kCancelCheckInterval);
      continue;
    }
    lock.unlock();
    writer->Write(Reply(now));
    lock.lock();
  }
  --watchers_;
  return grpc::Status::CANCELLED;
}

}  // namespace sparsekv
