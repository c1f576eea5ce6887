// A client's channel to one server.
#pragma once

#include <atomic>
#include <memory>

#include "base/mutex.h"
#include "rpc/wire/recovery_watch.h"
#include "rpc/wire/wire.h"

namespace grpc {
class Channel;
class ChannelCredentials;
}  // namespace grpc

namespace sparsekv {

// Thread-safe, except for SetIdentity, which must come before any concurrent use.
class Connection {
 public:
  Connection(std::string address, std::shared_ptr<grpc::ChannelCredentials> credentials,
             std::string_view token);

  // Records the server's index, and the number of servers. Both are 0 until then.
  void SetIdentity(const v1::HelloReply& hello);
  uint32_t index() const { return index_; }
  uint32_t count() const { return count_; }

  const std::string& address() const { return address_; }
  // The value of the token's header, or empty.
  const std::string& authorization() const { return authorization_; }
  // For error messages.
  std::string name() const;
  RecoveryWatch& recovery() { return recovery_; }

  // Calls go without a stream until then, since the server has refused one.
  std::atomic<std::chrono::steady_clock::time_point> no_streams_until{};
  // The latest stream that was opened got shared memory.
  std::atomic<bool> shares_memory = false;

  std::shared_ptr<grpc::Channel> channel() const;
  // Replaces a channel that has failed to connect. gRPC would wait up to two minutes before it
  // looked up the server's name again, and a new channel does that at once.
  void ReopenIfFailed();

 private:
  const std::string address_;
  const std::string authorization_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  uint32_t index_ = 0;
  uint32_t count_ = 0;
  RecoveryWatch recovery_;

  mutable Mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point reopened_at_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
