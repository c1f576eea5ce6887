// The flags of `sparsekv serve` and `sparsekv launch`.
#include <thread>

#include "rpc/replica/placement.h"
#include "tools/common/flags.h"
#include "tools/serve/commands.h"

namespace sparsekv {
namespace {

void AddEtcd(CLI::App& command, ReplicaOptions& replica) {
  CLI::Option* etcd =
      command
          .add_option("--etcd", replica.etcd.addresses,
                      "HOST:PORT,... of etcd. The server then takes a free place in a cluster, or "
                      "waits as a spare")
          ->excludes("--index", "--follow")
          ->needs("--dir")
          ->check([](const std::string& text) { return text.empty() ? "it is empty" : ""; });
  const auto add = [&](const std::string& flag, auto& value, const std::string& help) {
    return command.add_option(flag, value, help)->needs(etcd);
  };
  etcd->needs(add("--cluster", replica.cluster, "The cluster's name in etcd"));
  add("--copies", replica.copies,
      "How many servers have each share, if this one founds the cluster")
      ->check(Between(1, kMaxCopies));
  add("--advertise", replica.advertise,
      "HOST:PORT at which clients and servers reach this one (default: as --listen)");
  add("--zone", replica.zone, "Copies go to different zones, where there are any");
  add("--peer-ca", replica.peer_ca,
      "Trust other servers' certificates from this authority (default: --tls-ca, or --tls-cert)");
  add("--etcd-ca", replica.etcd.tls_ca, "Use TLS with etcd, and trust this authority");
  add("--etcd-cert", replica.etcd.tls_cert, "The PEM certificate to show etcd");
  add("--etcd-key", replica.etcd.tls_key, "Its key");
}

}  // namespace

void AddServe(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<ServeArguments>();
  CLI::App& command = *app.add_subcommand("serve", "Run one server");
  command.add_option("--dir", arguments->store.dir,
                     "Where rows spill and persist (default: memory only)");
  command
      .add_option_function<std::string>(
          "--follow",
          [arguments](const std::string& save) {
            arguments->store.source = {.path = save, .follow = true};
          },
          "Serve this save read-only, and keep up with it; --dir then holds only scratch files")
      ->type_name("SAVE");
  AddMemory(command, arguments->store.memory_bytes);
  command
      .add_option("--listen", arguments->server.listen,
                  "HOST:PORT or unix:///PATH; port 0 picks a free one")
      ->capture_default_str();
  command.add_option("--index", arguments->store.server_index, "Which server this is, from 0")
      ->capture_default_str();
  command
      .add_option("--count", arguments->store.server_count,
                  "How many servers there are, or with --etcd, how many shares")
      ->check(Between(1, kPartitions))
      ->capture_default_str();
  AddChoice(command, "--durability", arguments->store.durability,
            {{"log", Durability::kLog}, {"sync", Durability::kSync}, {"none", Durability::kNone}},
            "What a write survives: a crash (log, the default), power loss (sync), or only a clean "
            "stop (none)");
  command
      .add_option("--save-root", arguments->server.save_root,
                  "Clients save and load only below this directory or s3:// URL")
      ->capture_default_str();
  AddSecurity(command, arguments->server, "Require clients' certificates, from this authority");
  command.add_option("--read-token-file", arguments->server.read_token_file,
                     "Holds a token that can only read");
  command.add_flag("--insecure", arguments->server.insecure,
                   "Without a token, let in other users, and allow an address beyond loopback");
  command.add_option("--metrics", arguments->server.metrics,
                     "Serve Prometheus metrics on this HOST:PORT");
  command.add_option("--health", arguments->server.health,
                     "Also serve gRPC's health checks on this HOST:PORT, without TLS");
  AddChoice(command, "--log-format", arguments->log_format,
            {{"text", LogFormat::kText}, {"json", LogFormat::kJson}},
            "How to write the log (default: text)");
  AddSize(command, "--in-flight", arguments->server.in_flight_bytes,
          "For the keys and values of calls in progress (default: 2GiB)");
  AddEtcd(command, arguments->replica);
  // A hidden flag. Launchers pass it so that their servers' default memory budgets together fit the
  // machine.
  command.add_option("--servers-on-machine", arguments->tuning.stores_on_machine)
      ->check(Between(1, kPartitions))
      ->group("");
  // Hidden flags for tests. They make a server spill and write recovery points with little data,
  // and slow its recovery down.
  command.add_option("--test-resident-rows", arguments->tuning.max_resident_rows)->group("");
  command.add_option("--test-log-bytes", arguments->tuning.log_bytes_per_point)->group("");
  const auto pause_at_each_advance = [arguments](uint32_t ms) {
    arguments->tuning.on_recovery = [ms](RecoveryProgress) {
      std::this_thread::sleep_for(std::chrono::milliseconds(ms));
    };
  };
  command.add_option_function<uint32_t>("--test-recovery-pause-ms", pause_at_each_advance)
      ->group("");
  command.callback([&action, &command, arguments] {
    if (command.count("--count") != 0) arguments->replica.count = arguments->store.server_count;
    if (arguments->store.server_index >= arguments->store.server_count)
      throw CLI::ValidationError("--index", "it must be below --count");
    action = [arguments] { return Serve(*arguments); };
  });
}

void AddStatus(CLI::App& app, Action& action) {
  const auto store = std::make_shared<StoreArgument>(StoreArgument{.timeout_seconds = 2});
  const auto json = std::make_shared<bool>();
  CLI::App& command = *app.add_subcommand("status", "Show which of a cluster's servers are up");
  command.add_option("STORE", store->location, "grpc://host:port,host:port")->required();
  command.add_flag("--json", *json, "Print JSON");
  AddConnection(command, *store);
  command.callback(
      [&action, store, json] { action = [store, json] { return ShowStatus(*store, *json); }; });
}

void AddResize(CLI::App& app, Action& action) {
  const auto store = std::make_shared<StoreArgument>();
  const auto options = std::make_shared<Client::ResizeOptions>();
  CLI::App& command =
      *app.add_subcommand("resize", "Change a running cluster's number of shares or copies");
  command.add_option("STORE", store->location, "grpc://host:port of any server")->required();
  command.add_option("--count", options->count, "How many shares")->check(Between(1, kPartitions));
  command.add_option("--copies", options->copies, "How many servers have each share")
      ->check(Between(1, kMaxCopies));
  AddConnection(command, *store);
  command.callback([&action, store, options] {
    if (!options->count && !options->copies) throw CLI::RequiredError("--count or --copies");
    action = Interruptible([store, options] { return ResizeCluster(*store, *options); });
  });
}

void AddDrain(CLI::App& app, Action& action) {
  const auto store = std::make_shared<StoreArgument>();
  const auto address = std::make_shared<std::string>();
  CLI::App& command =
      *app.add_subcommand("drain", "Hand a server's work to others, so that it can be stopped");
  command.add_option("STORE", store->location, "grpc://host:port of any server")->required();
  command.add_option("SERVER", *address, "host:port, as status shows it")->required();
  AddConnection(command, *store);
  command.callback([&action, store, address] {
    action = Interruptible([store, address] { return DrainServer(*store, *address); });
  });
}

void AddLaunch(CLI::App& app, Action& action, const std::vector<std::string>& trainer) {
  const auto arguments = std::make_shared<LaunchArguments>();
  CLI::App& command = *app.add_subcommand("launch", "Run servers and trainers on this machine");
  command.add_option("--servers", arguments->servers, "How many servers")
      ->check(Between(1, 256))
      ->capture_default_str();
  command
      .add_option("--copies", arguments->copies,
                  "How many copies of each server to run. With more than one, it also runs etcd")
      ->check(Between(1, kMaxCopies))
      ->capture_default_str();
  command.add_option("--trainers", arguments->trainers, "How many copies of COMMAND")
      ->check(Between(1, 256))
      ->capture_default_str();
  command.add_option("--dir", arguments->dir,
                     "Server N keeps its data in DIR/server-N (default: memory only)");
  for (const std::string flag : {"--memory", "--durability", "--save-root"}) {
    command.add_option_function<std::string>(
        flag,
        [arguments, flag](const std::string& value) {
          arguments->server_flags.push_back(fmt::format("{}={}", flag, value));
        },
        "For each server, as in serve");
  }
  command.footer(
      "After the options come -- and COMMAND, the trainers' program with its arguments.");
  command.callback([&action, arguments, trainer] {
    if (trainer.empty()) throw CLI::RequiredError("-- COMMAND");
    arguments->command = trainer;
    action = [arguments] { return Launch(*arguments); };
  });
}

}  // namespace sparsekv
