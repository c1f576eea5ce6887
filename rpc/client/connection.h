// A client's link to one server, and what that server has promised it.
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

// Thread-safe once placed.
class Connection {
 public:
  Connection(std::string address, const std::shared_ptr<grpc::ChannelCredentials>& credentials,
             std::string_view token);

  // Records what the server said of itself.
  void Place(const v1::HelloReply& hello);
  uint32_t index() const { return index_; }
  uint32_t count() const { return count_; }

  // Fills in which server this should be, and unless told otherwise, which writes it should have.
  void Describe(v1::Session& session, bool with_receipts = true) const;
  void Keep(Receipt receipt);
  void KeepOnly(Receipt receipt);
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

  mutable Mutex mutex_;           // Guards the rest.
  std::deque<Receipt> receipts_;  // The latest from each of the server's last few runs.
  uint64_t known_position_ = 0;
};

}  // namespace sparsekv
