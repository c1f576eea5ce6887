#include "rpc/wire/addresses.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <charconv>

#include "table/partition.h"

namespace sparsekv {

std::optional<std::string_view> UnixPathOf(std::string_view address) {
  if (!address.starts_with("unix:///")) return std::nullopt;
  return address.substr(address.find('/') + 2);
}

Status CheckAddress(std::string_view address) {
  constexpr size_t kMaxPathBytes = sizeof(sockaddr_un::sun_path) - 1;
  if (const std::optional<std::string_view> path = UnixPathOf(address)) {
    // A comma would split the address in a list.
    if (path->size() <= kMaxPathBytes && path->find_first_of({",\0", 2}) == std::string_view::npos)
      return OkStatus();
    return InvalidArgument("the path of {} may have {} bytes at most, and no comma", address,
                           kMaxPathBytes);
  }
  if (PortOf(address).has_value()) return OkStatus();
  return InvalidArgument("\"{}\" is not HOST:PORT or unix:///PATH", address);
}

std::optional<uint16_t> PortOf(std::string_view address) {
  const size_t colon = address.rfind(':');
  if (colon == std::string_view::npos || colon == 0 || address.find('/') != std::string_view::npos)
    return std::nullopt;
  uint16_t port = 0;
  const auto parsed = std::from_chars(address.begin() + colon + 1, address.end(), port);
  return parsed.ec == std::errc() && parsed.ptr == address.end() ? std::optional(port)
                                                                 : std::nullopt;
}

std::string_view HostOf(std::string_view address) { return address.substr(0, address.rfind(':')); }

std::string_view WithoutBrackets(std::string_view host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

StatusOr<std::vector<std::string>> SplitAddresses(std::string_view addresses) {
  constexpr std::string_view kScheme = "grpc://";
  if (addresses.starts_with(kScheme)) addresses.remove_prefix(kScheme.size());
  std::vector<std::string> each;
  for (size_t begin = 0; begin <= addresses.size();) {
    std::string_view address = addresses.substr(begin, addresses.find(',', begin) - begin);
    begin += address.size() + 1;
    while (address.starts_with(' ')) address.remove_prefix(1);
    while (address.ends_with(' ')) address.remove_suffix(1);
    RETURN_IF_ERROR(CheckAddress(address));
    if (each.size() == kPartitions)
      return InvalidArgument("there may be {} servers at most", kPartitions);
    each.emplace_back(address);
  }
  return each;
}

bool IsLoopback(std::string_view address) {
  if (UnixPathOf(address)) return true;
  const std::string_view host = WithoutBrackets(HostOf(address));
  // No other name is trusted, since it might resolve differently by the time that it is bound.
  if (host == "localhost") return true;
  const addrinfo numeric{.ai_flags = AI_NUMERICHOST};
  addrinfo* found = nullptr;
  if (getaddrinfo(std::string(host).c_str(), nullptr, &numeric, &found) != 0) return false;
  const bool loopback =
      found->ai_family == AF_INET
          ? ntohl(reinterpret_cast<sockaddr_in*>(found->ai_addr)->sin_addr.s_addr) >> 24 == 127
          : IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<sockaddr_in6*>(found->ai_addr)->sin6_addr);
  freeaddrinfo(found);
  return loopback;
}

bool OnSameMachine(std::string_view a, std::string_view b) {
  return HostOf(a) == HostOf(b) || (IsLoopback(a) && IsLoopback(b));
}

}  // namespace sparsekv
