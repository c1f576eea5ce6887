// HOST:PORT, alone and in lists.
#pragma once

#include <optional>
#include <vector>

#include "base/status.h"

namespace sparsekv {

// Nothing unless `address` is HOST:PORT.
std::optional<uint16_t> PortOf(std::string_view address);
std::string_view HostOf(std::string_view address);
// "[::1]" becomes "::1".
std::string_view WithoutBrackets(std::string_view host);

// "host:port, host:port", with or without "grpc://" before it.
StatusOr<std::vector<std::string>> SplitAddresses(std::string_view addresses);

// Whether only this machine can reach a socket that listens on `address`.
bool IsLoopback(std::string_view address);

// Whether both name the same host, or both are loopback. No name is looked up.
bool OnSameMachine(std::string_view a, std::string_view b);

}  // namespace sparsekv
