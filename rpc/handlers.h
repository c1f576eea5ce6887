// What a server does for each method, apart from gRPC's threads and statuses.
#pragma once

#include "engine/engine.h"
#include "rpc/wire.h"

namespace sparsekv {

struct Incoming {
  const grpc::ByteBuffer& bytes;
  std::chrono::system_clock::time_point deadline;
};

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

  Reply Hello(const Incoming& message);
  Reply Create(const Incoming& message);
  Reply Drop(const Incoming& message);
  Reply Stats(const Incoming& message);
  Reply Read(const Incoming& message);
  Reply Write(const Incoming& message);
  Reply WriteStream(const Incoming& first, NextMessage next);
  Reply Prefetch(const Incoming& message);
  Reply Scan(const Incoming& message);
  Reply Step(const Incoming& message);

  // Cancels saves and loads, and refuses new ones.
  void StopJobs() { jobs_->Stop(); }

 private:
  class Allowance;

  // Unpacks a request, and checks its session.
  template <typename Request>
  StatusOr<Payload> Accept(const Incoming& message, Request& request);
  // The bytes of each of the section's columns.
  template <typename Section>
  StatusOr<std::vector<size_t>> ColumnBytes(const Section& section, RequestSize& size);

  Engine& engine_;
  const std::unique_ptr<Jobs> jobs_;
  std::atomic<size_t> bytes_in_flight_ = 0;
};

}  // namespace sparsekv
