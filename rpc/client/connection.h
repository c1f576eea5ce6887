// A client's channel to one server.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "base/mutex.h"
#include "rpc/wire/recovery_watch.h"
#include "rpc/wire/security.h"
#include "rpc/wire/wire.h"

namespace grpc {
class Channel;
class ClientContext;
}  // namespace grpc

namespace sparsekv {

// Thread-safe, except for SetIdentity and FollowPrimary, which must come before any concurrent use.
class Connection {
 public:
  Connection(std::string address, ClientSecrets secrets);

  // Records the server's index, and the number of servers. Both are 0 until then.
  void SetIdentity(uint32_t index, uint32_t count);
  uint32_t index() const { return index_; }
  uint32_t count() const { return count_; }

  std::string address() const;
  // For error messages.
  std::string name() const;
  RecoveryWatch& recovery() { return recovery_; }

  // Calls go without a stream until then, since the server has refused one.
  std::atomic<std::chrono::steady_clock::time_point> no_streams_until{};
  // The latest stream that was opened got shared memory.
  std::atomic<bool> shares_memory = false;

  // It is a new one if the files for TLS have changed.
  std::shared_ptr<grpc::Channel> channel();
  // Replaces a channel that has failed to connect. gRPC would wait up to two minutes before it
  // looked up the server's name again, and a new channel does that at once.
  void ReopenIfFailed();

  // Adds the token to a call's headers.
  void Authorize(grpc::ClientContext& context) const;
  // Makes one try of a call, and waits for it. `path` is the method's full name.
  Status CallOnce(const std::string& path, const google::protobuf::MessageLite& request,
                  google::protobuf::MessageLite& reply, std::chrono::milliseconds timeout);

  // Under etcd, a client's connection stands for a share, and moves to each new primary.

  // `on_trouble` asks for a look at the map. It must be quick.
  void FollowPrimary(std::function<void()> on_trouble) { on_trouble_ = std::move(on_trouble); }
  bool follows_primary() const { return on_trouble_ != nullptr; }
  void NoteTrouble() const { on_trouble_(); }
  // `outage` is the error for calls that get no answer there. With DataLoss, they do not retry.
  void MoveTo(const std::string& address, Status outage);
  // Rises whenever the address changes.
  uint64_t moves() const { return moves_; }
  Status outage() const;
  // A resize has replaced the share. Calls on this connection then end as Stale.
  std::atomic<bool> resized = false;

 private:
  void Reopen() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const ClientSecrets secrets_;
  uint32_t index_ = 0;
  uint32_t count_ = 0;
  RecoveryWatch recovery_;
  std::function<void()> on_trouble_;
  std::atomic<uint64_t> moves_ = 0;

  mutable Mutex mutex_;
  std::string address_ ABSL_GUARDED_BY(mutex_);
  Status outage_ ABSL_GUARDED_BY(mutex_);
  // Those that channel_ was opened with.
  std::shared_ptr<grpc::ChannelCredentials> credentials_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point reopened_at_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
