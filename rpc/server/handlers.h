// What a server does for each method of the protocol. server.cc connects these to gRPC.
#pragma once

#include "rpc/group/group_host.h"
#include "rpc/server/server_metrics.h"
#include "rpc/wire/wire_columns.h"

namespace sparsekv {

class Primary;

struct Incoming {
  const grpc::ByteBuffer& bytes;
  std::chrono::system_clock::time_point deadline;
  // Gives the client's address. Only the calls that are logged pay for it.
  std::function<std::string()> peer = [] { return "an unknown address"; };
  // Shared memory in which the reply's values may be built. The request may lie there too, so it
  // must have been copied first.
  MutableBytes reply_memory = {};
  // If not null, it gets the reply's claim on the bytes in flight. The claim otherwise lasts until
  // gRPC frees the reply, which on an open stream is not before the next one.
  std::shared_ptr<void>* reply_claim = nullptr;
};

// Thread-safe. Each method turns a request into its reply.
class Handlers {
 public:
  using Reply = StatusOr<grpc::ByteBuffer>;
  // Gives a stream's next message, or returns false at its end.
  using NextMessage = absl::FunctionRef<bool(grpc::ByteBuffer&)>;

  // `primary` is null without etcd, and otherwise owns the engine. `key_counts` must outlive this.
  Handlers(Engine& engine, std::shared_ptr<Primary> primary, std::shared_ptr<GroupHost> groups,
           const Path& save_root, size_t max_bytes_in_flight, KeyCounts& key_counts);
  ~Handlers();

  // Runs one of the methods below, except Await. Under etcd, it lets the reply out only if a
  // failover could not make it wrong.
  Reply Run(std::string_view method, absl::FunctionRef<Reply(Handlers&)> handle);

  Reply Hello(const Incoming& message);
  Reply Create(const Incoming& message);
  Reply Drop(const Incoming& message);
  Reply Stats(const Incoming& message);
  Reply Read(const Incoming& message);
  Reply Show(const Incoming& message);
  Reply Write(const Incoming& message);
  Reply WriteStream(const Incoming& first, NextMessage next);
  Reply Prefetch(const Incoming& message);
  Reply Scan(const Incoming& message);
  Reply Step(const Incoming& message);
  Reply Meet(const Incoming& message);
  // Does not block. See GroupHost::Await.
  void Await(const Incoming& message, const std::function<void(const Reply&)>& answer);

  const std::shared_ptr<GroupHost>& groups() const { return groups_; }

  // Cancels saves and loads, and refuses new ones.
  void StopJobs() { jobs_->Stop(); }

 private:
  class Allowance;

  // Unpacks a request, and checks its session.
  template <typename Request>
  StatusOr<Payload> Accept(const Incoming& message, Request& request);
  // Returns Stale if the variable is no longer what the session's client takes it for. Call it
  // after the variable was looked up or read, so that it vouches for that.
  Status CheckView(const v1::Session& session, std::optional<std::string_view> variable);
  // Checks a section of a read or write against its variable. Adds the section's columns to `out`,
  // and its bytes to `size`.
  template <typename Section>
  Status Measure(const v1::Session& session, const Section& section, RequestSize& size,
                 WireColumns& out);

  const std::shared_ptr<Primary> primary_;
  Engine& engine_;
  const std::shared_ptr<GroupHost> groups_;
  const std::unique_ptr<Jobs> jobs_;
  const size_t max_bytes_in_flight_;
  // A shared_ptr, since a reply counts until gRPC has sent it, which may be after we are destroyed.
  const std::shared_ptr<std::atomic<size_t>> bytes_in_flight_ =
      std::make_shared<std::atomic<size_t>>();
  KeyCounts& key_counts_;
  Mutex attachment_mutex_;  // Guards no field. See Show.
};

}  // namespace sparsekv
