#include "rpc/server/socket_owners.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

#include <cstring>
#include <fstream>

namespace sparsekv {
namespace {

// Copies an address into the form that sock_diag(7) takes.
void Describe(const sockaddr_storage& address, __be32* host, __be16& port) {
  if (address.ss_family == AF_INET6) {
    const auto& v6 = reinterpret_cast<const sockaddr_in6&>(address);
    std::memcpy(host, &v6.sin6_addr, sizeof v6.sin6_addr);
    port = v6.sin6_port;
  } else {
    const auto& v4 = reinterpret_cast<const sockaddr_in&>(address);
    host[0] = v4.sin_addr.s_addr;
    port = v4.sin_port;
  }
}

Status SystemError(int error) { return IoError("{}", std::generic_category().message(error)); }

// Finds the TCP socket that has these two ends, or failing that, one that listens on `own`.
StatusOr<inet_diag_msg> Find(int netlink, uint32_t sequence, const sockaddr_storage& own,
                             const sockaddr_storage& other) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header = {.nlmsg_len = sizeof request,
                    .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                    .nlmsg_flags = NLM_F_REQUEST,
                    .nlmsg_seq = sequence};
  request.body.sdiag_family = own.ss_family;
  request.body.sdiag_protocol = IPPROTO_TCP;
  request.body.idiag_states = ~0U;
  inet_diag_sockid& id = request.body.id;
  Describe(own, id.idiag_src, id.idiag_sport);
  Describe(other, id.idiag_dst, id.idiag_dport);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  if (send(netlink, &request, sizeof request, 0) < 0) return SystemError(errno);

  // The reply is ready once send returns, so there is no need to wait. We read only its fixed-size
  // start, and the kernel discards the remainder.
  for (;;) {
    struct {
      nlmsghdr header;
      union {
        inet_diag_msg socket;
        int negative_errno;
      };
    } reply{};
    sockaddr_nl sender{};
    socklen_t size = sizeof sender;
    if (recvfrom(netlink, &reply, sizeof reply, MSG_DONTWAIT, reinterpret_cast<sockaddr*>(&sender),
                 &size) < 0) {
      return SystemError(errno);
    }
    if (sender.nl_pid != 0 || reply.header.nlmsg_seq != sequence) continue;
    if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) return SystemError(-reply.negative_errno);
    return reply.socket;
  }
}

// A user namespace shows all the users that it does not map under one id, usually 65534.
bool StandsForUnmappedUsers(uid_t user) {
  uid_t overflow = 0;
  if (!(std::ifstream("/proc/sys/kernel/overflowuid") >> overflow)) overflow = 65534;
  if (user != overflow) return false;
  uint64_t mapped = 0;
  std::ifstream map("/proc/self/uid_map");
  for (uint64_t inside = 0, outside = 0, count = 0; map >> inside >> outside >> count;)
    mapped += count;
  return mapped < UINT32_MAX;
}

}  // namespace

SocketOwners::SocketOwners()
    : netlink_([] { return socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG); }),
      open_error_(netlink_.get() < 0 ? errno : 0) {}

Status SocketOwners::CheckWorks(int listening_socket) {
  constexpr std::string_view kContext = "the kernel does not answer sock_diag";
  sockaddr_storage own{};
  socklen_t size = sizeof own;
  if (getsockname(listening_socket, reinterpret_cast<sockaddr*>(&own), &size) != 0)
    return SystemError(errno);
  if (StandsForUnmappedUsers(geteuid()))
    return IoError("in this user namespace, other users have our id {} too", geteuid());
  if (own.ss_family == AF_UNIX) return OkStatus();
  if (open_error_ != 0) return WithContext(SystemError(open_error_), kContext);
  const StatusOr<inet_diag_msg> found =
      Find(netlink_.get(), ++sequence_, own, {.ss_family = own.ss_family});
  RETURN_IF_ERROR(WithContext(found.status(), kContext));
  if (found->idiag_uid != geteuid()) return IoError("the kernel names another user for our socket");
  return OkStatus();
}

std::optional<uid_t> SocketOwners::PeerOf(int connection) {
  sockaddr_storage ours{};
  sockaddr_storage theirs{};
  socklen_t size = sizeof ours;
  if (getsockname(connection, reinterpret_cast<sockaddr*>(&ours), &size) != 0) return std::nullopt;
  if (ours.ss_family == AF_UNIX) {
    ucred peer{};
    size = sizeof peer;
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
    return peer.uid;
  }
  if (getpeername(connection, reinterpret_cast<sockaddr*>(&theirs), &size) != 0)
    return std::nullopt;
  const StatusOr<inet_diag_msg> found = Find(netlink_.get(), ++sequence_, theirs, ours);
  // A socket that its process has closed has no inode, and the kernel may report root as its owner.
  if (!found.ok() || found->idiag_state != TCP_ESTABLISHED || found->idiag_inode == 0)
    return std::nullopt;
  return found->idiag_uid;
}

}  // namespace sparsekv
