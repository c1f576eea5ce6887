// Binds a server's Unix socket, or its port on every address that its host name stands for.
#pragma once

#include <list>
#include <memory>

#include "base/descriptor.h"
#include "base/status.h"

namespace sparsekv {

struct ListeningSockets {
  // `address` has passed CheckAddress. A wildcard takes both IPv4 and IPv6, and so does
  // "localhost". Addresses that this machine lacks are left out, as long as one remains.
  static StatusOr<ListeningSockets> Bind(std::string_view address);

  std::list<Descriptor> sockets;                // They do not block.
  uint16_t port = 0;                            // The same for all.
  std::shared_ptr<void> socket_file = nullptr;  // Deletes a Unix socket's file when it is released.
};

}  // namespace sparsekv
