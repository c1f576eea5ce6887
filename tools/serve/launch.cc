// `sparsekv launch`, which runs a job's servers and trainers on this machine.
#include <absl/cleanup/cleanup.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <netinet/in.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>

#include "base/hash.h"
#include "base/scratch_directory.h"
#include "tools/serve/commands.h"
#include "tools/serve/supervisor.h"

namespace sparsekv {
namespace {

using Children = std::vector<const Supervisor::Child*>;

// How long a child may take to stop, and a server to start. Servers get long because they replay
// their log as they start, and write their rows to disk as they stop.
constexpr std::chrono::seconds kServerPatience{3600};
constexpr std::chrono::seconds kTrainerPatience{10};
constexpr std::chrono::seconds kEtcdPatience{60};
constexpr std::chrono::seconds kCopyPatience{30};
constexpr std::string_view kEtcdSocket = "localhost:1";
constexpr int kMostRestarts = 100;

StatusOr<std::string> NewToken() {
  std::array<uint64_t, 4> bits{};
  if (getentropy(bits.data(), sizeof bits) != 0) return IoError("the system has no random numbers");
  return Hex(bits[0]) + Hex(bits[1]) + Hex(bits[2]) + Hex(bits[3]);
}

// Finds a port for MASTER_PORT, which torch.distributed uses.
StatusOr<uint16_t> FreePort() {
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  const absl::Cleanup closer = [&] { close(probe); };
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(probe, generic, size) != 0 || getsockname(probe, generic, &size) != 0)
    return IoError("no port is free");
  return ntohs(address.sin_port);
}

bool Ended(const Supervisor::Child* child) { return child->wait_status.has_value(); }

Status FirstFailure(const Children& children) {
  Status status;
  for (const Supervisor::Child* child : children) status.Update(child->outcome());
  return status;
}

class LocalJob {
 public:
  LocalJob(const LaunchArguments& arguments, Supervisor& supervisor, Path self,
           const std::string& token)
      : arguments_(arguments),
        supervisor_(supervisor),
        self_(std::move(self)),
        environment_{{"SPARSEKV_TOKEN", token}} {}

  Status Run() {
    if (has_copies()) RETURN_IF_ERROR(StartEtcd());
    RETURN_IF_ERROR(StartServers());
    if (has_copies()) RETURN_IF_ERROR(AwaitCopies());
    RETURN_IF_ERROR(StartTrainers());
    const auto over = [&] {
      return std::ranges::all_of(trainers_, Ended) || !FirstFailure(trainers_).ok();
    };
    const auto needs_us = [&] { return over() || !CheckServers().ok(); };
    do {
      RETURN_IF_ERROR(supervisor_.RunUntil(needs_us, std::nullopt));
      if (has_copies()) RETURN_IF_ERROR(RestartServers());
      RETURN_IF_ERROR(CheckServers());
    } while (!over());
    return FirstFailure(trainers_);
  }

  Status Stop() {
    supervisor_.Stop(trainers_, kTrainerPatience);
    supervisor_.Stop(servers_, kServerPatience);
    if (etcd_ != nullptr) supervisor_.Stop({&etcd_, 1}, kTrainerPatience);
    return FirstFailure(servers_);
  }

 private:
  bool has_copies() const { return arguments_.copies > 1; }
  Path DataRoot() const {
    return arguments_.dir.empty() && scratch_ ? scratch_->path() : Path(arguments_.dir);
  }

  Status CheckServers() const {
    if (etcd_ != nullptr && Ended(etcd_)) {
      return Aborted(
          "etcd has ended; --copies needs the program etcd, from Debian's etcd-server or "
          "from conda-forge");
    }
    RETURN_IF_ERROR(FirstFailure(servers_));
    const auto ended = std::ranges::find_if(servers_, Ended);
    return ended == servers_.end() ? OkStatus() : Aborted("{} was stopped", (*ended)->name);
  }

  // It listens on sockets in a private folder, since any user who could reach it could change the
  // map. etcd takes a socket's name only in the form of HOST:PORT, and in its working directory.
  Status StartEtcd() {
    ASSIGN_OR_RETURN(scratch_, ScratchDirectory::In({}));
    const Path data = std::filesystem::absolute(DataRoot()) / "etcd";
    RETURN_IF_ERROR(Files().CreatePrivateDirectory(data));
    const std::string peers = "unix://localhost:2";
    ASSIGN_OR_RETURN(
        etcd_,
        supervisor_.Start("etcd",
                          {"env", "--chdir=" + scratch_->path().native(), "etcd", "--name=launch",
                           "--data-dir=" + data.native(), "--logger=zap", "--log-level=panic",
                           "--auto-compaction-retention=1", "--election-timeout=500",
                           fmt::format("--listen-client-urls=unix://{}", kEtcdSocket),
                           fmt::format("--advertise-client-urls=unix://{}", kEtcdSocket),
                           "--listen-peer-urls=" + peers, "--initial-advertise-peer-urls=" + peers,
                           "--initial-cluster=launch=" + peers},
                          {}, false));
    const auto listens = [&] { return Ended(etcd_) || exists(scratch_->path() / kEtcdSocket); };
    RETURN_IF_ERROR(supervisor_.RunUntil(listens, kEtcdPatience));
    return CheckServers();
  }

  StatusOr<const Supervisor::Child*> StartServer(uint32_t number) {
    std::vector<std::string> command{
        self_, "serve", "--listen=127.0.0.1:0", fmt::format("--count={}", arguments_.servers),
        fmt::format("--servers-on-machine={}", arguments_.servers * arguments_.copies)};
    if (has_copies()) {
      command.insert(command.end(),
                     {"--etcd=unix://" + (scratch_->path() / kEtcdSocket).native(),
                      "--cluster=launch", fmt::format("--copies={}", arguments_.copies)});
    } else {
      command.push_back(fmt::format("--index={}", number));
    }
    if (!DataRoot().empty())
      command.push_back("--dir=" + (DataRoot() / fmt::format("server-{}", number)).native());
    command.insert(command.end(), arguments_.server_flags.begin(), arguments_.server_flags.end());
    return supervisor_.Start(fmt::format("server {}", number), command, environment_, true);
  }

  // A server that ends before it has joined would do so again.
  Status RestartServers() {
    for (uint32_t number = 0; number < servers_.size(); ++number) {
      const Supervisor::Child*& server = servers_[number];
      if (!Ended(server) || !server->greeting) continue;
      if (++restarts_ > kMostRestarts) return Aborted("servers have ended {} times", restarts_);
      fmt::print(stderr, "sparsekv: {} has ended, and is started again\n", server->name);
      ASSIGN_OR_RETURN(server, StartServer(number));
    }
    return OkStatus();
  }

  // Lets the trainers start with all copies in sync, unless the tables are so large that copying
  // them takes long.
  Status AwaitCopies() {
    const std::string backups = std::to_string(arguments_.servers * (arguments_.copies - 1));
    // A process of its own asks, since this one must have no threads.
    const std::string script = R"sh(
        until [ "$("$0" status "$1" --json | grep -c '"role": "backup"')" = "$2" ]
        do sleep 0.1; done)sh";
    ASSIGN_OR_RETURN(
        const auto* waiter,
        supervisor_.Start("status", {"sh", "-c", script, self_, "grpc://" + Addresses(), backups},
                          environment_, false));
    const auto done = [&] { return Ended(waiter) || !CheckServers().ok(); };
    const Status waited = supervisor_.RunUntil(done, kCopyPatience);
    supervisor_.Stop({&waiter, 1}, kTrainerPatience);
    return absl::IsAborted(waited) ? waited : CheckServers();
  }

  std::string Addresses() const {
    std::vector<std::string> addresses;
    // A server's first line is "listening on HOST:PORT".
    for (const Supervisor::Child* server : servers_)
      addresses.push_back(server->greeting->substr(server->greeting->rfind(' ') + 1));
    return fmt::format("{}", fmt::join(addresses, ","));
  }

  Status StartServers() {
    // The first go ahead, so that the cluster adopts the rows of a launch without copies.
    RETURN_IF_ERROR(StartServersUpTo(arguments_.servers));
    return StartServersUpTo(arguments_.servers * arguments_.copies);
  }

  Status StartServersUpTo(uint32_t count) {
    while (servers_.size() < count) {
      ASSIGN_OR_RETURN(const auto* server, StartServer(servers_.size()));
      servers_.push_back(server);
    }
    const auto listening = [](const Supervisor::Child* server) {
      return server->greeting.has_value();
    };
    RETURN_IF_ERROR(supervisor_.RunUntil(
        [&] { return std::ranges::all_of(servers_, listening) || !CheckServers().ok(); },
        kServerPatience));
    return CheckServers();
  }

  Status StartTrainers() {
    ASSIGN_OR_RETURN(const uint16_t port, FreePort());
    const char* path = std::getenv("PATH");
    environment_.insert({{"SPARSEKV_SERVERS", Addresses()},
                         {"SPARSEKV_JOB", Hex(RandomId())},
                         {"SPARSEKV_ROLE", ""},
                         {"TRAINING_ROLE", ""},
                         {"WORLD_SIZE", std::to_string(arguments_.trainers)},
                         {"LOCAL_WORLD_SIZE", std::to_string(arguments_.trainers)},
                         {"MASTER_ADDR", "127.0.0.1"},
                         {"MASTER_PORT", std::to_string(port)},
                         {"PYTHONUNBUFFERED", "1"},
                         {"PATH", fmt::format("{}:{}", path != nullptr ? path : "/usr/bin:/bin",
                                              self_.parent_path().native())}});
    for (uint32_t rank = 0; rank < arguments_.trainers; ++rank) {
      environment_["RANK"] = environment_["LOCAL_RANK"] = std::to_string(rank);
      ASSIGN_OR_RETURN(const auto* trainer,
                       supervisor_.Start(fmt::format("trainer {}", rank), arguments_.command,
                                         environment_, false));
      trainers_.push_back(trainer);
    }
    return OkStatus();
  }

  const LaunchArguments& arguments_;
  Supervisor& supervisor_;
  const Path self_;
  Supervisor::Environment environment_;
  // With copies: has etcd's sockets, and without --dir, all of the data.
  std::unique_ptr<ScratchDirectory> scratch_;
  const Supervisor::Child* etcd_ = nullptr;
  int restarts_ = 0;
  Children servers_;
  Children trainers_;
};

}  // namespace

Status Launch(const LaunchArguments& arguments) {
  RETURN_IF_ERROR(WithContext(CheckLocalPath(arguments.dir), "--dir"));
  std::error_code error;
  const Path self = std::filesystem::read_symlink("/proc/self/exe", error);
  if (error) return IoError("cannot find this program: {}", error.message());
  ASSIGN_OR_RETURN(const std::string token, NewToken());
  ASSIGN_OR_RETURN(const auto supervisor, Supervisor::Begin());
  LocalJob job(arguments, *supervisor, self, token);
  Status status = job.Run();
  status.Update(job.Stop());
  return status;
}

}  // namespace sparsekv
