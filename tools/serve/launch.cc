// `sparsekv launch`, which runs a job's servers and trainers on this machine.
#include <absl/cleanup/cleanup.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <netinet/in.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>

#include "base/hash.h"
#include "tools/serve/commands.h"
#include "tools/serve/supervisor.h"

namespace sparsekv {
namespace {

using Children = std::vector<const Supervisor::Child*>;

// How long a child may take to stop, and a server to start. Servers get long because they replay
// their log as they start, and write their rows to disk as they stop.
constexpr std::chrono::seconds kServerPatience{3600};
constexpr std::chrono::seconds kTrainerPatience{10};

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
    RETURN_IF_ERROR(StartServers());
    RETURN_IF_ERROR(StartTrainers());
    const auto over = [&] {
      return std::ranges::all_of(trainers_, Ended) || std::ranges::any_of(servers_, Ended) ||
             !FirstFailure(trainers_).ok();
    };
    RETURN_IF_ERROR(supervisor_.RunUntil(over, std::nullopt));
    RETURN_IF_ERROR(CheckServers());
    return FirstFailure(trainers_);
  }

  Status Stop() {
    supervisor_.Stop(trainers_, kTrainerPatience);
    supervisor_.Stop(servers_, kServerPatience);
    return FirstFailure(servers_);
  }

 private:
  Status CheckServers() const {
    RETURN_IF_ERROR(FirstFailure(servers_));
    const auto ended = std::ranges::find_if(servers_, Ended);
    return ended == servers_.end() ? OkStatus() : Aborted("{} was stopped", (*ended)->name);
  }

  Status StartServers() {
    for (uint32_t index = 0; index < arguments_.servers; ++index) {
      std::vector<std::string> command{self_,
                                       "serve",
                                       "--listen=127.0.0.1:0",
                                       fmt::format("--index={}", index),
                                       fmt::format("--count={}", arguments_.servers),
                                       fmt::format("--servers-on-machine={}", arguments_.servers)};
      if (!arguments_.dir.empty())
        command.push_back("--dir=" +
                          (Path(arguments_.dir) / fmt::format("server-{}", index)).native());
      command.insert(command.end(), arguments_.server_flags.begin(), arguments_.server_flags.end());
      ASSIGN_OR_RETURN(const auto* server, supervisor_.Start(fmt::format("server {}", index),
                                                             command, environment_, true));
      servers_.push_back(server);
    }
    const auto listening = [](const Supervisor::Child* server) {
      return server->greeting.has_value();
    };
    RETURN_IF_ERROR(supervisor_.RunUntil(
        [&] {
          return std::ranges::all_of(servers_, listening) || std::ranges::any_of(servers_, Ended);
        },
        kServerPatience));
    return CheckServers();
  }

  Status StartTrainers() {
    std::vector<std::string> addresses;
    // A server's first line is "listening on HOST:PORT".
    for (const Supervisor::Child* server : servers_)
      addresses.push_back(server->greeting->substr(server->greeting->rfind(' ') + 1));
    ASSIGN_OR_RETURN(const uint16_t port, FreePort());
    const char* path = std::getenv("PATH");
    environment_.insert({{"SPARSEKV_SERVERS", fmt::format("{}", fmt::join(addresses, ","))},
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
