// Serves grpc.health.v1.Health, for the whole server and for our service by name.
//
// We do not use gRPC's own implementation. It starts threads that poll every connection, and each
// of our calls would then wait for two of them to wake and pass it on.
#pragma once

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/sync_stream.h>

#include <condition_variable>

#include "base/mutex.h"

namespace sparsekv {

// Thread-safe. It starts out not serving.
class HealthService final : public grpc::Service {
 public:
  HealthService();

  void SetServing(bool serving);

 private:
  grpc::Status Check(grpc::ServerContext* context, const grpc::ByteBuffer* request,
                     grpc::ByteBuffer* reply);
  grpc::Status Watch(grpc::ServerContext* context, const grpc::ByteBuffer* request,
                     grpc::ServerWriter<grpc::ByteBuffer>* writer);

  Mutex mutex_;
  std::condition_variable changed_;
  bool serving_ ABSL_GUARDED_BY(mutex_) = false;
  int watchers_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sparsekv
