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

void AddMemory(CLI::App& command, uint64_t& bytes) {
  const auto parse = [&bytes](const std::string& text) {
    const StatusOr<uint64_t> size = ParseSize(text);
    if (!size.ok()) throw CLI::ValidationError("--memory", std::string(MessageOf(size.status())));
    bytes = *size;
  };
  command
      .add_option_function<std::string>("--memory", parse,
                                        "Memory budget, such as 8GiB (default: half of the "
                                        "machine's, or three quarters without a directory)")
      ->type_name("SIZE");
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

void AddTimeout(CLI::App& command, StoreArgument& store) {
  command.add_option("--timeout", store.timeout_seconds, "Seconds to wait for a server")
      ->check(Between(0.001, 80000))
      ->capture_default_str();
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
  // Hidden, and not public: they let tests spill and make recovery points with little data.
  command.add_option("--test-resident-rows", arguments->tuning.max_resident_rows)->group("");
  command.add_option("--test-log-bytes", arguments->tuning.log_bytes_per_point)->group("");
  command.callback([&action, arguments] {
    if (arguments->store.server_index >= arguments->store.server_count)
      throw CLI::ValidationError("--index", "it must be below --count");
    action = [arguments] { return Serve(*arguments); };
  });
}

void AddTrain(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<TrainArguments>();
  DataOptions& data = arguments->data;
  CLI::App& command =
      *app.add_subcommand("train", "Fit a click model to CSV or Criteo-format files");
  command.add_option("FILE", data.files, "Every tenth example is held out")->required()->take_all();
  command.add_option(
      "--store", arguments->store.location,
      "grpc://host:port,..., a data directory, or a save to start from (default: memory only)");
  AddMemory(command, arguments->store.memory_bytes);
  AddTimeout(command, arguments->store);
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
};

void AddInspect(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<StoreCommand>();
  CLI::App& command = *app.add_subcommand("inspect", "Show a store's variables and sizes");
  command.add_option("STORE", arguments->store.location, kStoreHelp)->required();
  AddTimeout(command, arguments->store);
  command.add_flag("--json", arguments->flag, "Print JSON");
  command.callback([&action, arguments] {
    action = [arguments] { return Inspect(arguments->store, arguments->flag); };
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
  AddTimeout(command, arguments->store);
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
  Action action;
  for (const auto add : {AddServe, AddTrain, AddInspect, AddSave, AddVerify}) add(app, action);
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
