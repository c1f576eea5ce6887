// What a server does for each method, apart from gRPC's threads and statuses.
#pragma once

#include "engine/engine.h"
#include "rpc/wire.h"

namespace sparsekv {

// Thread-safe. Each method turns a request into its reply.
class Handlers {
 public:
  using Reply = StatusOr<grpc::ByteBuffer>;
  // Gives a stream's next message, or returns false at its end.
  using NextMessage = absl::FunctionRef<bool(grpc::ByteBuffer&)>;

  // The keys and values of the reads and writes in progress. Past it, clients are told to retry.
  static constexpr size_t kMaxBytesInFlight = 2 * kGiB;

  Handlers(Engine& engine, const Path& save_root)
      : engine_(engine), jobs_(engine.NewJobs(save_root)) {}

  Reply Hello(const grpc::ByteBuffer& message);
  Reply Create(const grpc::ByteBuffer& message);
  Reply Drop(const grpc::ByteBuffer& message);
  Reply Stats(const grpc::ByteBuffer& message);
  Reply Read(const grpc::ByteBuffer& message);
  Reply Write(const grpc::ByteBuffer& message);
  Reply WriteStream(const grpc::ByteBuffer& first, NextMessage next);
  Reply Prefetch(const grpc::ByteBuffer& message);
  Reply Scan(const grpc::ByteBuffer& message);
  Reply Step(const grpc::ByteBuffer& message);

  // Cancels saves and loads, and refuses new ones.
  void StopJobs() { jobs_->Stop(); }

 private:
  class Allowance;

  // Unpacks a request, and checks its session.
  template <typename Request>
  StatusOr<Payload> Accept(const grpc::ByteBuffer& message, Request& request);
  // The bytes of each of the section's columns.
  template <typename Section>
  StatusOr<std::vector<size_t>> ColumnBytes(const Section& section, RequestSize& size);

  Engine& engine_;
  const std::unique_ptr<Jobs> jobs_;
  std::atomic<size_t> bytes_in_flight_ = 0;
};

}  // namespace sparsekv
