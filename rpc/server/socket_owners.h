// Asks the kernel which user is at the other end of a connection within this machine.
#pragma once

#include <sys/types.h>

#include <optional>

#include "base/descriptor.h"
#include "base/status.h"

namespace sparsekv {

// Not thread-safe.
class SocketOwners {
 public:
  SocketOwners();

  // Checks that the kernel can tell this process's user from all others, by asking who owns one of
  // our own listening sockets.
  Status CheckWorks(int listening_socket);

  // The user who owns the socket at the other end. Returns nullopt if that socket has been closed,
  // or is in another network namespace.
  std::optional<uid_t> PeerOf(int connection);

 private:
  // It stays open, so that a lookup works even when no descriptor is left.
  const Descriptor netlink_;
  const int open_error_;
  uint32_t sequence_ = 0;
};

}  // namespace sparsekv
