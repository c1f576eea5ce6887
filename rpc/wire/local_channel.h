// A client's way to a server on its own host: shared memory for the bytes of messages, and a pair
// of sockets for their frames. A frame on gRPC would wake several threads, and here it wakes one.
//
// Neither has a name in any file system. The server hands both to the client over a Unix socket,
// and each process closes the memory's descriptor once it has mapped it. So no third process can
// open the memory, and the kernel frees it when both have unmapped it or died.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <array>
#include <memory>

#include "base/bytes.h"
#include "base/descriptor.h"
#include "base/hash.h"

namespace sparsekv {

// Holds the largest piece into which a client splits a call.
inline constexpr size_t kSharedBytes = 2 * kMiB;

// One end. One thread at a time may use it, and no method waits.
class LocalChannel {
 public:
  // Makes a channel, and sends its other end to a ChannelReceiver. Returns null if this host has no
  // such receiver, or if the system refuses.
  static std::unique_ptr<LocalChannel> SendTo(uint64_t receiver_name, uint64_t secret);

  // Takes over `socket`.
  explicit LocalChannel(int socket) : socket_([socket] { return socket; }) {}
  ~LocalChannel();

  // Fails unless `descriptor` is memory that SendTo made.
  bool Map(int descriptor);
  // The other process may change the bytes at any time. Read each of them once, and check the copy.
  MutableBytes memory() const { return memory_; }

  // To poll for a frame, or for the channel's end.
  int socket() const { return socket_.get(); }
  // Fails if the other end is gone, or if the frame is too large.
  bool Send(const grpc::ByteBuffer& frame) const;
  // Fails if there is no frame. The frame is valid until the next call.
  bool Receive(grpc::ByteBuffer& frame);
  // Ends the channel for both sides.
  void HangUp() const;

 private:
  static constexpr size_t kMaxLocalFrameBytes = 8 * kKiB;

  const Descriptor socket_;
  MutableBytes memory_;
  std::array<std::byte, kMaxLocalFrameBytes> received_{};
};

// The client's socket for getting a channel. Any user can see its name and send to it, so only a
// message with the secret counts. That reaches the server through gRPC.
class ChannelReceiver {
 public:
  ChannelReceiver();

  // 0 if the system refused a socket.
  uint64_t name() const { return name_; }
  uint64_t secret() const { return secret_; }
  // Does not wait. Returns null if the server has sent nothing.
  std::unique_ptr<LocalChannel> Take() const;

 private:
  const Descriptor socket_;
  uint64_t name_ = RandomId();
  const uint64_t secret_ = RandomId();
};

}  // namespace sparsekv
