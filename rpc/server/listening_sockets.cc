#include "rpc/server/listening_sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "rpc/wire/addresses.h"

namespace sparsekv {
namespace {

// A connection ends if what it has sent goes unacknowledged for this long. It is gRPC's default.
constexpr int kUnacknowledgedMs = 20'000;
// How often to try again for port 0. The port that the system picks on a host's first address may
// be taken on its second.
constexpr int kFreePortTries = 8;
constexpr int kSocketType = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;

union Endpoint {
  sockaddr_in6 v6;
  sockaddr_in v4;
  sockaddr any;

  bool is_v6() const { return any.sa_family == AF_INET6; }
  socklen_t size() const { return is_v6() ? sizeof v6 : sizeof v4; }
  in_port_t& port() { return is_v6() ? v6.sin6_port : v4.sin_port; }
  bool is_wildcard() const {
    return is_v6() ? IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr) : v4.sin_addr.s_addr == INADDR_ANY;
  }
};

// Resolves `host`, and appends those of its addresses that are not yet in `endpoints`.
Status LookUp(const std::string& host, std::vector<Endpoint>& endpoints) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &wanted, &found); error != 0)
    return Unavailable("{}", gai_strerror(error));
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    Endpoint endpoint{};
    std::memcpy(&endpoint, each->ai_addr, std::min<size_t>(each->ai_addrlen, sizeof endpoint));
    const auto same = [&](const Endpoint& other) {
      return std::memcmp(&other.any, each->ai_addr, endpoint.size()) == 0;
    };
    if (std::ranges::none_of(endpoints, same)) endpoints.push_back(endpoint);
  }
  freeaddrinfo(found);
  return OkStatus();
}

StatusOr<std::vector<Endpoint>> Resolve(std::string_view host) {
  const auto look_up_both = [](const char* v4, const char* v6) -> StatusOr<std::vector<Endpoint>> {
    std::vector<Endpoint> both;
    RETURN_IF_ERROR(LookUp(v4, both));
    RETURN_IF_ERROR(LookUp(v6, both));
    return both;
  };
  // IsLoopback trusts this name, so it must mean loopback whatever /etc/hosts or DNS says.
  if (host == "localhost") return look_up_both("127.0.0.1", "::1");
  std::vector<Endpoint> endpoints;
  RETURN_IF_ERROR(LookUp(std::string(WithoutBrackets(host)), endpoints));
  const auto is_wildcard = [](const Endpoint& each) { return each.is_wildcard(); };
  if (std::ranges::any_of(endpoints, is_wildcard)) return look_up_both("0.0.0.0", "::");
  return endpoints;
}

// Returns 0 or an errno. A port of 0 in `endpoint` becomes the one that the system chose.
int Listen(int socket, Endpoint& endpoint) {
  const auto set = [socket](int level, int option, int value) {
    return setsockopt(socket, level, option, &value, sizeof value) == 0;
  };
  if (socket < 0) return errno;
  // Accepted connections inherit these two options. Failures are ignored, since the options only
  // tune performance, and some sandboxes lack them.
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, kUnacknowledgedMs);
  // The IPv6 wildcard must not take IPv4 too, since the IPv4 wildcard gets a socket of its own.
  if (endpoint.is_v6() && !set(IPPROTO_IPV6, IPV6_V6ONLY, endpoint.is_wildcard() ? 1 : 0))
    return errno;
  socklen_t size = endpoint.size();
  // SO_REUSEADDR lets a restarted server have its port at once. The system caps the backlog.
  const bool listening = set(SOL_SOCKET, SO_REUSEADDR, 1) &&
                         bind(socket, &endpoint.any, size) == 0 && listen(socket, INT_MAX) == 0 &&
                         getsockname(socket, &endpoint.any, &size) == 0;
  return listening ? 0 : errno;
}

// Returns 0 or an errno.
int ListenOnAll(const std::vector<Endpoint>& endpoints, ListeningSockets& bound) {
  for (Endpoint endpoint : endpoints) {
    endpoint.port() = htons(bound.port);
    const Descriptor& descriptor =
        bound.sockets.emplace_back([&] { return socket(endpoint.any.sa_family, kSocketType, 0); });
    const int error = Listen(descriptor.get(), endpoint);
    if (error == EADDRNOTAVAIL || error == EAFNOSUPPORT) {
      bound.sockets.pop_back();
      continue;
    }
    // Fail even if the port is taken on only one address. Otherwise some clients would reach
    // another server.
    if (error != 0) return error;
    bound.port = ntohs(endpoint.port());
  }
  return bound.sockets.empty() ? EADDRNOTAVAIL : 0;
}

// A killed server leaves its socket's file behind, and nobody answers there.
bool IsAbandoned(const sockaddr_un& endpoint) {
  struct stat status{};
  if (lstat(endpoint.sun_path, &status) != 0 || !S_ISSOCK(status.st_mode)) return false;
  const Descriptor probe([] { return socket(AF_UNIX, kSocketType, 0); });
  return connect(probe.get(), reinterpret_cast<const sockaddr*>(&endpoint), sizeof endpoint) != 0 &&
         errno == ECONNREFUSED;
}

StatusOr<ListeningSockets> ListenOnPath(const std::string& path) {
  sockaddr_un endpoint{.sun_family = AF_UNIX};
  path.copy(endpoint.sun_path, sizeof endpoint.sun_path - 1);
  if (IsAbandoned(endpoint)) unlink(path.c_str());
  ListeningSockets bound;
  const int listening =
      bound.sockets.emplace_back([] { return socket(AF_UNIX, kSocketType, 0); }).get();
  if (listening < 0 ||
      bind(listening, reinterpret_cast<const sockaddr*>(&endpoint), sizeof endpoint) != 0 ||
      listen(listening, INT_MAX) != 0) {
    return Unavailable("{}", errno == EADDRINUSE ? "another server or a file has that path"
                                                 : std::generic_category().message(errno));
  }
  bound.socket_file = {nullptr, [path](void*) { unlink(path.c_str()); }};
  return bound;
}

}  // namespace

StatusOr<ListeningSockets> ListeningSockets::Bind(std::string_view address) {
  const std::string context = fmt::format("cannot listen on {}", address);
  if (const std::optional<std::string_view> path = UnixPathOf(address)) {
    StatusOr<ListeningSockets> bound = ListenOnPath(std::string(*path));
    RETURN_IF_ERROR(WithContext(bound.status(), context));
    return bound;
  }
  const StatusOr<std::vector<Endpoint>> endpoints = Resolve(HostOf(address));
  RETURN_IF_ERROR(WithContext(endpoints.status(), context));
  const uint16_t port = PortOf(address).value_or(0);
  for (int tries = 1;; ++tries) {
    ListeningSockets bound{.port = port};
    const int error = ListenOnAll(*endpoints, bound);
    if (error == 0) return bound;
    if (error == EADDRINUSE && port == 0 && tries < kFreePortTries) continue;
    return Unavailable("{}: {}", context,
                       error == EADDRINUSE      ? "the port is in use"
                       : error == EADDRNOTAVAIL ? "the address is not this machine's"
                                                : std::generic_category().message(error));
  }
}

}  // namespace sparsekv
