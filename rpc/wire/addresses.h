// Parses and compares addresses of the form HOST:PORT or unix:///PATH.
#pragma once

#include <optional>
#include <vector>

#include "base/status.h"

namespace sparsekv {

// Returns nullopt unless `address` is unix:///PATH.
std::optional<std::string_view> UnixPathOf(std::string_view address);
// Fails unless `address` has one of the two forms.
Status CheckAddress(std::string_view address);

// Returns nullopt unless `address` is HOST:PORT.
std::optional<uint16_t> PortOf(std::string_view address);
std::string_view HostOf(std::string_view address);
// "[::1]" becomes "::1".
std::string_view WithoutBrackets(std::string_view host);

// Splits "host:port, host:port", which may begin with "grpc://".
StatusOr<std::vector<std::string>> SplitAddresses(std::string_view addresses);

// Whether only this machine can reach a socket that listens on `address`.
bool IsLoopback(std::string_view address);

// Whether both name the same host, or both are loopback. No name is looked up.
bool OnSameMachine(std::string_view a, std::string_view b);

}  // namespace sparsekv
