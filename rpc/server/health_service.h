// Serves grpc.health.v1.Health, for the whole server and for our service by name. Those say whether
// it is ready. The name "liveness" is served for as long as the process answers at all.
//
// We do not use gRPC's own implementation. It starts threads that poll every connection, and each
// of our calls would then wait for two of them to wake and pass it on.
#pragma once

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/sync_stream.h>

#include <atomic>
#include <functional>
#include <optional>

namespace sparsekv {

// Thread-safe.
class HealthService final : public grpc::Service {
 public:
  explicit HealthService(std::function<bool()> is_ready);

 private:
  enum class Health : uint8_t { kServing = 1, kNotServing = 2, kServiceUnknown = 3 };

  Health HealthOf(const grpc::ByteBuffer& request) const;
  static grpc::ByteBuffer Reply(Health health);
  grpc::Status Check(grpc::ServerContext* context, const grpc::ByteBuffer* request,
                     grpc::ByteBuffer* reply);
  grpc::Status Watch(grpc::ServerContext* context, const grpc::ByteBuffer* request,
                     grpc::ServerWriter<grpc::ByteBuffer>* writer);

  const std::function<bool()> is_ready_;
  std::atomic<int> watchers_ = 0;
};

}  // namespace sparsekv
