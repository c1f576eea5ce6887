// A client's channel to one server, and the receipts for the writes that the server has
// acknowledged.
#pragma once

#include <deque>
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
  Connection(std::string address, const std::shared_ptr<grpc::ChannelCredentials>& credentials,
             std::string_view token);

  // Records the server's index, the number of servers, and the server's latest write position.
  void SetIdentity(const v1::HelloReply& hello);
  uint32_t index() const { return index_; }
  uint32_t count() const { return count_; }

  // Sets the index and count that the server should have. `with_receipts` adds the receipts, which
  // makes the server refuse the call if it has lost any of those writes.
  void FillSession(v1::Session& session, bool with_receipts = true) const;
  void KeepReceipt(Receipt receipt);
  // Forgets all earlier receipts. It is for a load that has replaced whatever the server lost.
  void ResetReceipts(Receipt receipt);
  uint64_t known_position() const;

  const std::string& address() const { return address_; }
  // The value of the token's header, or empty.
  const std::string& authorization() const { return authorization_; }
  // For error messages.
  std::string name() const;
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  RecoveryWatch& recovery() { return recovery_; }

 private:
  const std::string address_;
  const std::string authorization_;
  const std::shared_ptr<grpc::Channel> channel_;
  uint32_t index_ = 0;
  uint32_t count_ = 0;
  RecoveryWatch recovery_;

  mutable Mutex mutex_;
  // The latest receipt from each of the server's last few runs. A run lasts until a restart.
  std::deque<Receipt> receipts_ ABSL_GUARDED_BY(mutex_);
  uint64_t known_position_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sparsekv
