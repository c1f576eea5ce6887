// A server's part in a cluster under etcd. It drives the Membership with real time, pings and etcd,
// and has the LocalCopy follow it.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/sync_stream.h>

#include "rpc/replica/local_copy.h"
#include "sparsekv/server.h"

namespace sparsekv {

// Thread-safe, except for Stop.
class Replica {
 public:
  using CopyStream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  struct Figures {
    std::string_view role;
    size_t copies_in_sync = 0;  // Of the server's share.
    size_t copies_wanted = 0;
    uint64_t takeovers = 0;
    uint64_t backups_dropped = 0;
    uint64_t rebuilds = 0;
    bool reaches_etcd = false;
    uint64_t backup_lag_records = 0;            // Of a primary: what its furthest follower lacks.
    std::chrono::duration<double> apply_lag{};  // See LogMirror::lag.
  };

  // `server` has the TLS settings, and `address` is where it listens.
  static StatusOr<std::unique_ptr<Replica>> Join(ReplicaOptions options,
                                                 const Server::Options& server,
                                                 std::shared_ptr<Tokens> tokens,
                                                 const std::string& address, Frontend frontend);
  Replica(const ReplicaOptions& options, Path root, std::unique_ptr<FileLock> lock, EtcdMap etcd,
          EtcdMap etcd_for_users, Joined joined, Dialer dial, Frontend frontend);
  ~Replica();

  // Gives up the server's role, and closes its store. The methods below still answer.
  Status Stop();

  // The handlers of the methods that do not need a primary.
  v1::HelloReply Locate(const v1::HelloRequest::Locate& request);
  StatusOr<v1::PingMessage> Ping(const v1::PingMessage& request);
  Status Copy(grpc::ServerContext& context, CopyStream& stream);
  StatusOr<v1::ManageReply> Manage(const v1::ManageRequest& request);
  StatusOr<v1::MoveReply> Move(const v1::MoveRequest& request, Chain body);

  // The error for a client's call while this is no primary.
  Status Refusal() const;
  const LocalCopy& copy() const { return copy_; }
  Figures figures() const;
  bool IsReady() const { return membership_->Read(&Membership::IsReady); }

 private:
  class Pinger;

  ServerReport Report() const;
  void Tick();
  void SyncMap();
  // Asks the same witness as last time, or the next if that did not answer.
  void AskWitness();
  // Logs what has changed. Returns false for a map that does not follow the known one.
  bool Learn(ClusterMap map);

  const std::unique_ptr<FileLock> lock_;  // On the data directory, which may have no store open.
  const Dialer dial_;
  const std::shared_ptr<LiveMembership> membership_;
  LocalCopy copy_;

  // These two are used only by SyncMap.
  EtcdMap etcd_;
  bool in_step_with_etcd_ = true;
  std::atomic<bool> reaches_etcd_ = true;
  std::atomic<uint64_t> heard_epoch_ = 0;  // The highest that another server has reported.
  std::atomic<uint64_t> takeovers_ = 0;
  std::atomic<uint64_t> backups_dropped_ = 0;
  // Used only by AskWitness.
  size_t witness_turn_ = 0;
  std::unique_ptr<Connection> witness_;
  // Used only by Tick.
  std::map<std::pair<ServerId, std::string>, std::unique_ptr<Pinger>> pingers_;
  std::vector<std::unique_ptr<Pinger>> cancelled_;

  Mutex manage_mutex_;
  EtcdMap etcd_for_users_ ABSL_GUARDED_BY(manage_mutex_);
  ClusterMap map_for_users_ ABSL_GUARDED_BY(manage_mutex_);  // As that last read or wrote it.

  Mutex stream_mutex_;
  // The latest call of Copy. The next one ends it, since its primary may be gone without a word.
  grpc::ServerContext* latest_stream_ ABSL_GUARDED_BY(stream_mutex_) = nullptr;

  // Each has a thread, so that neither etcd nor the disk can delay the others.
  std::optional<Periodic> maintainer_;
  std::optional<Periodic> map_syncer_;
  std::optional<Periodic> witness_asker_;
  std::optional<Periodic> ticker_;
};

}  // namespace sparsekv
