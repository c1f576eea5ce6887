#include <CLI/CLI.hpp>

#include <cmath>

#include "base/sizes.h"
#include "tools/commands.h"

namespace sparsekv {
namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;
constexpr const char* kStoreHelp =
    "A save, the data directory of a stopped store, or grpc://host:port,host:port";

// What to do once the arguments have been parsed.
using Action = std::function<Status()>;

template <typename Value>
void AddChoice(CLI::App& command, const std::string& flag, Value& value,
               const std::map<std::string, Value>& choices, const std::string& help) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  command
      .add_option_function<std::string>(
          flag, [&value, choices](const std::string& name) { value = choices.at(name); }, help)
      ->check(CLI::IsMember(names));
}

void AddSize(CLI::App& command, const std::string& flag, uint64_t& bytes, const std::string& help) {
  const auto parse = [flag, &bytes](const std::string& text) {
    const StatusOr<uint64_t> size = ParseSize(text);
    if (!size.ok()) throw CLI::ValidationError(flag, std::string(MessageOf(size.status())));
    bytes = *size;
  };
  command.add_option_function<std::string>(flag, parse, help)->type_name("SIZE");
}

void AddMemory(CLI::App& command, uint64_t& bytes) {
  AddSize(command, "--memory", bytes,
          "Memory budget, such as 8GiB (default: half of the machine's, or three quarters without "
          "a directory)");
}

// CLI::Range lets NaN through.
CLI::Validator Between(double low, double high) {
  return {[=](const std::string& text) {
            double value = NAN;
            const bool good =
                CLI::detail::lexical_cast(text, value) && value >= low && value <= high;
            return good ? "" : fmt::format("{} is not a number from {} to {}", text, low, high);
          },
          ""};
}

template <typename Options>
void AddSecurity(CLI::App& command, std::string& token_file, Options& options,
                 const std::string& ca_help) {
  command.add_option("--token-file", token_file, "Holds the token (default: SPARSEKV_TOKEN)");
  command.add_option("--tls-cert", options.tls_cert, "This side's PEM certificate");
  command.add_option("--tls-key", options.tls_key, "Its key");
  command.add_option("--tls-ca", options.tls_ca, ca_help);
}

void AddConnection(CLI::App& command, StoreArgument& store) {
  command.add_option("--timeout", store.timeout_seconds, "Seconds to wait for a server")
      ->check(Between(0.001, 80000))
      ->capture_default_str();
  AddSecurity(command, store.token_file, store.client,
              "Use TLS, and trust servers' certificates from this authority");
}

void AddServe(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<ServeArguments>();
  CLI::App& command = *app.add_subcommand("serve", "Run one server");
  command.add_option("--dir", arguments->store.dir,
                     "Where rows spill and persist (default: memory only)");
  AddMemory(command, arguments->store.memory_bytes);
  command.add_option("--listen", arguments->server.listen, "HOST:PORT; port 0 picks a free one")
      ->capture_default_str();
  command.add_option("--index", arguments->store.server_index, "Which server this is, from 0")
      ->capture_default_str();
  command.add_option("--count", arguments->store.server_count, "How many servers there are")
      ->check(Between(1, kPartitions))
      ->capture_default_str();
  AddChoice(command, "--durability", arguments->store.durability,
            {{"log", Durability::kLog}, {"sync", Durability::kSync}, {"none", Durability::kNone}},
            "What a write survives: a crash (log, the default), power loss (sync), or only a clean "
            "stop (none)");
  command
      .add_option("--save-root", arguments->server.save_root,
                  "Clients save and load only below this directory")
      ->capture_default_str();
  AddSecurity(command, arguments->token_file, arguments->server,
              "Require clients' certificates, from this authority");
  command.add_flag("--insecure", arguments->server.insecure,
                   "Allow an address beyond loopback without a token");
  command.add_option("--metrics", arguments->server.metrics,
                     "Serve Prometheus metrics on this HOST:PORT");
  AddSize(command, "--in-flight", arguments->server.in_flight_bytes,
          "For the keys and values of calls in progress (default: 2GiB)");
  // Hidden, and not public: they let tests spill and make recovery points with little data.
  command.add_option("--test-resident-rows", arguments->tuning.max_resident_rows)->group("");
  command.add_option("--test-log-bytes", arguments->tuning.log_bytes_per_point)->group("");
  command.callback([&action, arguments] {
    if (arguments->store.server_index >= arguments->store.server_count)
      throw CLI::ValidationError("--index", "it must be below --count");
    action = [arguments] { return Serve(*arguments); };
  });
}

void AddLaunch(CLI::App& app, Action& action, const std::vector<std::string>& trainer) {
  const auto arguments = std::make_shared<LaunchArguments>();
  CLI::App& command = *app.add_subcommand("launch", "Run servers and trainers on this machine");
  command.add_option("--servers", arguments->servers, "How many servers")
      ->check(Between(1, 256))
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

void AddTrain(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<TrainArguments>();
  DataOptions& data = arguments->data;
  CLI::App& command =
      *app.add_subcommand("train", "Fit a click model to CSV or Criteo-format files");
  command.add_option("FILE", data.files, "Every tenth example is held out")->required()->take_all();
  command.add_option("--store", arguments->store.location,
                     "grpc://host:port,..., a data directory, or a save to start from (default: "
                     "SPARSEKV_SERVERS, or memory only)");
  AddMemory(command, arguments->store.memory_bytes);
  AddConnection(command, arguments->store);
  AddChoice<std::optional<Communicator::Mode>>(
      command, "--mode", arguments->mode,
      {{"sync", Communicator::Mode::kSync},
       {"async", Communicator::Mode::kAsync},
       {"half_async", Communicator::Mode::kHalfAsync},
       {"geo", Communicator::Mode::kGeo}},
      "How trainers work together (default: sync, if there are several)");
  command.add_option("--threads", arguments->threads, "Training threads in each trainer")
      ->check(Between(1, 256))
      ->capture_default_str();
  command.add_option("--geo-steps", arguments->geo_steps, "Steps between exchanges in geo mode")
      ->check(Between(1, 1e9))
      ->capture_default_str();
  AddChoice(command, "--format", data.format,
            {{"csv", DataFormat::kCsv}, {"criteo", DataFormat::kCriteo}},
            "Default: told from the content");
  command.add_option("--label", data.label, "The column to predict")->capture_default_str();
  command
      .add_option_function<double>(
          "--positive-from", [&data](double x) { data.positive_from = x; },
          "Labels this high are positive (default: labels are 0 or 1)")
      ->check(Between(-1e300, 1e300));
  command.add_option("--ignore", data.ignored, "A column to leave out; may be repeated")
      ->allow_extra_args(false)
      ->take_all();
  AddChoice(command, "--model", arguments->factorize, {{"lr", false}, {"fm", true}},
            "Logistic regression, or a factorization machine (the default)");
  command.add_option("--dim", arguments->dim, "Factors for each feature")
      ->check(Between(1, kMaxDim - 1))
      ->capture_default_str();
  command.add_option("--lr", arguments->lr, "Adagrad's learning rate")
      ->check(Between(0, 1e6))
      ->capture_default_str();
  command.add_option("--epochs", arguments->epochs, "0 only evaluates")
      ->check(Between(0, 1e6))
      ->capture_default_str();
  command.add_option("--batch", arguments->batch, "Examples in a step")
      ->check(Between(1, 1 << 20))
      ->capture_default_str();
  command
      .add_option("--shuffle", arguments->shuffle,
                  "Examples in the shuffle buffer; 0 keeps the files' order")
      ->check(Between(0, 1 << 26))
      ->capture_default_str();
  command.add_option("--seed", arguments->seed, "For the first weights and the shuffle")
      ->capture_default_str();
  command.add_option("--load", arguments->load, "Load this save before training");
  command.add_option("--save", arguments->save, "Save to this directory afterwards");
  command.add_flag("--json", arguments->json, "Print the result as JSON");
  command.callback([&action, arguments] { action = [arguments] { return Train(*arguments); }; });
}

struct StoreCommand {
  StoreArgument store;
  std::string directory;
  bool flag = false;
  double watch_seconds = 0;
};

void AddInspect(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<StoreCommand>();
  CLI::App& command = *app.add_subcommand("inspect", "Show a store's variables and sizes");
  command.add_option("STORE", arguments->store.location, kStoreHelp)->required();
  AddConnection(command, arguments->store);
  command.add_flag("--json", arguments->flag, "Print JSON");
  auto* watch = command.add_flag_callback(
      "--watch",
      [arguments] {
        if (arguments->watch_seconds == 0) arguments->watch_seconds = 2;
      },
      "Repeat, with rates, until interrupted");
  command
      .add_option("--interval", arguments->watch_seconds, "Seconds between repeats (default: 2)")
      ->check(Between(0.01, 86400))
      ->needs(watch);
  command.callback([&action, arguments] {
    action = [arguments] {
      return Inspect(arguments->store, arguments->flag, arguments->watch_seconds);
    };
  });
}

void AddSave(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<StoreCommand>();
  CLI::App& command = *app.add_subcommand("save", "Save all of a store's variables");
  command.add_option("STORE", arguments->store.location, kStoreHelp)->required();
  command.add_option("DIR", arguments->directory, "For servers, a path below their --save-root")
      ->required();
  command.add_flag("--incremental", arguments->flag,
                   "Write only what changed since DIR's last save");
  AddMemory(command, arguments->store.memory_bytes);
  AddConnection(command, arguments->store);
  command.callback([&action, arguments] {
    action = [arguments] {
      return SaveStore(arguments->store, arguments->directory, arguments->flag);
    };
  });
}

void AddVerify(CLI::App& app, Action& action) {
  const auto directory = std::make_shared<std::string>();
  CLI::App& command =
      *app.add_subcommand("verify", "Check every file of a save or a stopped store");
  command.add_option("DIR", *directory, "A save or a data directory")->required();
  command.callback(
      [&action, directory] { action = [directory] { return VerifyDirectory(*directory); }; });
}

}  // namespace

int RunCommandLine(int argc, const char* const* argv) {
  CLI::App app("A storage engine and parameter server for very large embedding tables", "sparsekv");
  app.set_version_flag("--version", "sparsekv " SPARSEKV_VERSION);
  app.require_subcommand(1);
  app.option_defaults()->take_last();
  // A trainer's command stays away from the parser, which would take a word such as [1,2] apart.
  std::vector<std::string> trainer;
  if (argc > 1 && std::string_view(argv[1]) == "launch") {
    const char* const* dashes = std::find(argv, argv + argc, std::string_view("--"));
    if (dashes != argv + argc) trainer.assign(dashes + 1, argv + argc);
    argc = static_cast<int>(dashes - argv);
  }
  Action action;
  for (const auto add : {AddServe, AddTrain, AddInspect, AddSave, AddVerify}) add(app, action);
  AddLaunch(app, action, trainer);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  Status status = action();
  if (std::fflush(stdout) != 0) status.Update(IoError("cannot write to standard output"));
  if (!status.ok()) fmt::print(stderr, "sparsekv: {}\n", MessageOf(status));
  return status.ok() ? 0 : kFailure;
}

}  // namespace sparsekv
