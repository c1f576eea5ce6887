// Binds a server's port on every address that its host name stands for.
#pragma once

#include <list>

#include "base/descriptor.h"
#include "base/status.h"

namespace sparsekv {

struct ListeningSockets {
  // `address` is HOST:PORT. A wildcard takes both IPv4 and IPv6, and so does "localhost". Addresses
  // that this machine lacks are left out, as long as one remains.
  static StatusOr<ListeningSockets> Bind(std::string_view address);

  std::list<Descriptor> sockets;  // They do not block.
  uint16_t port = 0;              // The same for all.
};

}  // namespace sparsekv
