#include "rpc/server/listener.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <grpcpp/server_builder.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <thread>

#include "base/logging.h"
#include "base/system_limits.h"
#include "rpc/server/listening_sockets.h"
#include "rpc/server/socket_owners.h"
#include "rpc/wire/catching.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using Acceptor = grpc::experimental::ExternalConnectionAcceptor;

// A refused connection stays open this long, so that the client can make a call and learn why.
constexpr std::chrono::seconds kRefusalTime{2};
// The pause after a failure to accept, and the interval between checks of the refused connections.
constexpr std::chrono::milliseconds kTick{100};
constexpr std::chrono::seconds kWarningInterval{10};

// How many refused connections may stay open, at two descriptors each. Further ones are closed at
// once, and their clients get no reason.
size_t MaxRefusedConnections() { return std::clamp<size_t>(OpenFileLimit() / 32, 1, 256); }

// Logs at most once an interval, since a client that is turned away soon tries again.
class Warning {
 public:
  void Log(std::string_view message) {
    if (Clock::now() < quiet_until_) return;
    quiet_until_ = Clock::now() + kWarningInterval;
    LogMessage(LogLevel::kWarning, message);
  }

 private:
  Clock::time_point quiet_until_;
};

// Counts the sockets that gRPC has open. gRPC does not tell us when it closes one, so we check
// whether each descriptor still has the same inode.
class OpenConnections {
 public:
  void Add(int socket) { inodes_[socket] = InodeOf(socket); }

  bool FewerThan(size_t limit) {
    // A recount takes a system call for each socket. While the server stays full, pause for ten
    // times the recount's duration, so that a flood of new clients cannot keep this thread busy.
    if (inodes_.size() >= limit && Clock::now() >= next_look_) {
      const Clock::time_point start = Clock::now();
      std::erase_if(inodes_, [](const auto& each) { return InodeOf(each.first) != each.second; });
      next_look_ = inodes_.size() < limit ? start : start + 10 * (Clock::now() - start);
    }
    return inodes_.size() < limit;
  }

 private:
  // Returns 0 unless `socket` is an open socket. gRPC may close the descriptor at any time. That is
  // harmless here, but with fstat in place of fstatat, ThreadSanitizer would report a race.
  static ino_t InodeOf(int socket) {
    struct stat status{};
    const bool is_open = fstatat(socket, "", &status, AT_EMPTY_PATH) == 0;
    return is_open && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
  }

  std::map<int, ino_t> inodes_;
  Clock::time_point next_look_;
};

bool HasHungUp(int connection) {
  pollfd watched{connection, POLLRDHUP, 0};
  return poll(&watched, 1, 0) > 0;
}

// After Start, only thread_ touches the mutable members, so there is no lock.
class SocketListener final : public Listener {
 public:
  SocketListener(ListeningSockets bound, size_t max_connections)
      : bound_(std::move(bound)), max_connections_(max_connections) {}

  ~SocketListener() override {
    if (!thread_.joinable()) return;
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }

  Status AddTo(grpc::ServerBuilder& builder, const Server::Options& options,
               const ServerSecrets& secrets) {
    if (stop_.get() < 0) return ResourceExhausted("no file descriptor is left; raise ulimit -n");
    if (AdmitsOnlyOwnUser(options)) {
      const Status works = owners_.emplace().CheckWorks(bound_.sockets.front().get());
      if (!works.ok()) {
        return FailedPrecondition(
            "cannot keep this machine's other users out ({}); give a token (--token-file), or let "
            "them in with --insecure",
            MessageOf(works));
      }
    }
    const auto add = [&](const Status& refusal) {
      return builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
          secrets.Credentials(refusal));
    };
    for_clients_ = add(OkStatus());
    const Status stranger = PermissionDenied(
        "it has no token, so it admits only the user that runs it; to share it, give the server "
        "and its clients a token (--token-file or SPARSEKV_TOKEN)");
    for_strangers_ = add(stranger);
    const Status full = Unavailable(
        "it has as many connections as it may, which is half of its limit on open files; close "
        "some clients, or raise its ulimit -n");
    for_excess_ = add(full);
    return OkStatus();
  }

  void Start() override {
    thread_ = std::thread([this] {
      while (!stopped_) {
        const Status status = Catching([this] { return AcceptSome(); });
        if (status.ok()) continue;
        failure_warning_.Log(
            fmt::format("cannot accept a connection, and will try again: {}", MessageOf(status)));
        std::this_thread::sleep_for(kTick);
      }
    });
  }

  uint16_t port() const override { return bound_.port; }

 private:
  // A refused connection, which the destructor ends. It has a duplicate of the descriptor, since
  // gRPC may close the original at any time.
  struct Refused {
    explicit Refused(int connection)
        : socket([connection] { return fcntl(connection, F_DUPFD_CLOEXEC, 0); }) {}
    ~Refused() { shutdown(socket.get(), SHUT_RDWR); }

    Descriptor socket;
    Clock::time_point until = Clock::now() + kRefusalTime;
  };

  // Waits for something to do, and takes at most one connection from each socket.
  Status AcceptSome() {
    std::vector<pollfd> watched{{stop_.get(), POLLIN, 0}};
    for (const Descriptor& socket : bound_.sockets) watched.push_back({socket.get(), POLLIN, 0});
    const int timeout_ms = refused_.empty() ? -1 : static_cast<int>(kTick.count());
    if (poll(watched.data(), watched.size(), timeout_ms) < 0) return Failure();
    stopped_ = watched[0].revents != 0;
    while (!refused_.empty() && refused_.front().until <= Clock::now()) refused_.pop_front();
    for (const pollfd& each : std::span(watched).subspan(1)) {
      if (each.revents != 0 && !stopped_) RETURN_IF_ERROR(Accept(each.fd));
    }
    return OkStatus();
  }

  // Converts errno after poll or accept. It returns OK if there was merely nothing to accept.
  static Status Failure() {
    if (errno == EINTR || errno == EAGAIN || errno == ECONNABORTED) return OkStatus();
    return IoError("{}", std::generic_category().message(errno));
  }

  Status Accept(int listening_socket) {
    const int connection =
        accept4(listening_socket, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (connection < 0) return Failure();
    absl::Cleanup closer = [connection] { close(connection); };
    Acceptor* const acceptor = Choose(connection);
    if (acceptor == nullptr) return OkStatus();
    std::move(closer).Cancel();
    Acceptor::NewConnectionParameters parameters;
    parameters.listener_fd = listening_socket;
    parameters.fd = connection;
    acceptor->HandleNewConnection(&parameters);
    return OkStatus();
  }

  // Admits or refuses the connection, and returns the acceptor to give it to. Null means close it.
  Acceptor* Choose(int connection) {
    const std::optional<uid_t> user = owners_ ? owners_->PeerOf(connection) : std::nullopt;
    // Check this after PeerOf. If the connection has ended, another may have reused its addresses,
    // and PeerOf may have named that one's user.
    if (HasHungUp(connection)) return nullptr;
    if (owners_ && user != own_user_) {
      stranger_warning_.Log(fmt::format(
          "refused a connection from {}: without a token, only user {} gets in",
          user ? fmt::format("user {}", *user) : "a user that cannot be told", own_user_));
      return Refuse(connection, *for_strangers_);
    }
    if (!open_.FewerThan(max_connections_)) {
      excess_warning_.Log(fmt::format(
          "refused a connection: {} are open, which is half of the limit on open files; raise "
          "ulimit -n",
          max_connections_));
      return Refuse(connection, *for_excess_);
    }
    open_.Add(connection);
    return for_clients_.get();
  }

  Acceptor* Refuse(int connection, Acceptor& acceptor) {
    if (refused_.size() >= MaxRefusedConnections()) return nullptr;
    return refused_.emplace_back(connection).socket.get() >= 0 ? &acceptor : nullptr;
  }

  const ListeningSockets bound_;
  const size_t max_connections_;
  const Descriptor stop_{[] { return eventfd(0, EFD_CLOEXEC); }};
  const uid_t own_user_ = geteuid();
  std::optional<SocketOwners> owners_;  // Only if other users are kept out.
  // gRPC serves the connections given to for_clients_. On those given to the other two, it fails
  // every call with the reason: the client is another user, or there are too many connections.
  std::unique_ptr<Acceptor> for_clients_;
  std::unique_ptr<Acceptor> for_strangers_;
  std::unique_ptr<Acceptor> for_excess_;
  OpenConnections open_;
  std::list<Refused> refused_;  // Oldest first. They are not counted in open_.
  Warning stranger_warning_;
  Warning excess_warning_;
  Warning failure_warning_;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace

StatusOr<std::unique_ptr<Listener>> Listener::Add(grpc::ServerBuilder& builder,
                                                  const Server::Options& options,
                                                  const ServerSecrets& secrets,
                                                  size_t max_connections) {
  ASSIGN_OR_RETURN(ListeningSockets bound, ListeningSockets::Bind(options.listen));
  auto listener = std::make_unique<SocketListener>(std::move(bound), max_connections);
  RETURN_IF_ERROR(listener->AddTo(builder, options, secrets));
  return listener;
}

}  // namespace sparsekv
