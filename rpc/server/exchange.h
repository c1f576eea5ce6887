// Serves the method Exchange: a stream that stays open, and carries one call after another.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/sync_stream.h>

#include "rpc/server/handlers.h"

namespace sparsekv {

// Thread-safe.
class Exchanges {
 public:
  using Stream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;
  using Handle = absl::FunctionRef<Handlers::Reply(Handlers&)>;
  // Runs one call, as it would be run outside a stream.
  using Dispatch = absl::FunctionRef<Handlers::Reply(std::string_view method, Handle)>;

  // Even an idle stream has up to kSharedBytes: its shared memory, or its last reply.
  explicit Exchanges(size_t max_idle_bytes);

  // Returns when the stream ends. After any error, the client goes on with plain calls.
  Status Serve(grpc::ServerContext& context, Stream& stream, Dispatch dispatch);

 private:
  const int max_streams_;
  std::atomic<int> spare_streams_;
  std::atomic<int> spare_channels_;
};

}  // namespace sparsekv
