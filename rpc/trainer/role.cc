// Reads a process's role from the environment variables of sparsekv, PaddlePaddle or torchrun.
#include <algorithm>
#include <charconv>
#include <ostream>

#include "base/status.h"
#include "rpc/wire/addresses.h"
#include "sparsekv/fleet.h"

namespace sparsekv {
namespace {

struct Setting {
  std::string_view name;
  std::string value;
};

// The first of these environment variables that is set and not empty.
Setting FirstOf(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0')
      return {name, value};
  }
  return {};
}

StatusOr<uint32_t> Number(const Setting& setting, uint32_t otherwise) {
  if (setting.name.empty()) return otherwise;
  const std::string_view text = setting.value;
  uint32_t number = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), number);
  if (parsed.ec == std::errc() && parsed.ptr == text.end()) return number;
  return InvalidArgument("{} must be a whole number, not \"{}\"", setting.name, text);
}

StatusOr<uint32_t> ServerIndex(const std::vector<std::string>& servers) {
  if (const Setting index = FirstOf({"SPARSEKV_SERVER_INDEX"}); !index.name.empty())
    return Number(index, 0);
  if (servers.size() == 1) return 0;
  const std::string own = FirstOf({"POD_IP"}).value + ":" + FirstOf({"PADDLE_PORT"}).value;
  const auto found = std::ranges::find(servers, own);
  if (found != servers.end()) return static_cast<uint32_t>(found - servers.begin());
  return InvalidArgument(
      "a server needs SPARSEKV_SERVERS and SPARSEKV_SERVER_INDEX, or a POD_IP and PADDLE_PORT that "
      "are among the servers");
}

}  // namespace

StatusOr<Role> Role::FromEnvironment() {
  Role role{.job = FirstOf({"SPARSEKV_JOB"}).value, .token = FirstOf({"SPARSEKV_TOKEN"}).value};
  if (const Setting servers = FirstOf({"SPARSEKV_SERVERS", "PADDLE_PSERVERS_IP_PORT_LIST"});
      !servers.name.empty()) {
    const auto addresses = SplitAddresses(servers.value);
    RETURN_IF_ERROR(WithContext(addresses.status(), servers.name));
    role.servers = *addresses;
  }
  Setting kind = FirstOf({"SPARSEKV_ROLE", "TRAINING_ROLE"});
  std::ranges::transform(kind.value, kind.value.begin(),
                         [](unsigned char c) { return tolower(c); });
  role.servers_take_part = !kind.name.empty();
  role.is_server = kind.value == "server" || kind.value == "pserver";
  if (role.servers_take_part && !role.is_server && kind.value != "worker" &&
      kind.value != "trainer")
    return InvalidArgument("{} must be server or worker, not \"{}\"", kind.name, kind.value);

  ASSIGN_OR_RETURN(role.workers, Number(FirstOf({"WORLD_SIZE", "PADDLE_TRAINERS_NUM"}), 1));
  ASSIGN_OR_RETURN(role.index, role.is_server ? ServerIndex(role.servers)
                                              : Number(FirstOf({"RANK", "PADDLE_TRAINER_ID"}), 0));
  if (const size_t count = role.is_server ? role.servers.size() : role.workers;
      role.index >= count) {
    return InvalidArgument("the environment makes this {} {} of {}, and they count from 0",
                           role.is_server ? "server" : "worker", role.index, count);
  }
  // Each of torchrun's nodes counts its own restarts, so the workers agree only if there is one
  // node.
  if (FirstOf({"LOCAL_WORLD_SIZE"}).value == FirstOf({"WORLD_SIZE"}).value)
    role.attempt = FirstOf({"TORCHELASTIC_RESTART_COUNT"}).value;
  return role;
}

std::vector<std::string> Role::FileShard(std::span<const std::string> files) const {
  if (is_server) return {};
  const auto start_of = [&](size_t rank) {
    return files.begin() + rank * (files.size() / workers) + std::min(rank, files.size() % workers);
  };
  return {start_of(index), start_of(index + 1)};
}

void Role::PrintOnRank(std::ostream& out, std::string_view message, uint32_t rank) const {
  if (!is_server && index == rank) out << message << '\n' << std::flush;
}

}  // namespace sparsekv
