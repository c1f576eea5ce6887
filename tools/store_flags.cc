#include "tools/flags.h"

namespace sparsekv {
namespace {

constexpr const char* kStoreHelp =
    "A save, the data directory of a stopped store, or grpc://host:port,host:port";

struct StoreCommand {
  StoreArgument store;
  std::string directory;
  bool json = false;
  double watch_seconds = 0;
  SaveOptions save;
};

void AddInspect(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<StoreCommand>();
  CLI::App& command = *app.add_subcommand("inspect", "Show a store's variables and sizes");
  command.add_option("STORE", arguments->store.location, kStoreHelp)->required();
  AddConnection(command, arguments->store);
  command.add_flag("--json", arguments->json, "Print JSON");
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
      return Inspect(arguments->store, arguments->json, arguments->watch_seconds);
    };
  });
}

void AddSave(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<StoreCommand>();
  CLI::App& command = *app.add_subcommand("save", "Save all of a store's variables");
  command.add_option("STORE", arguments->store.location, kStoreHelp)->required();
  command.add_option("DIR", arguments->directory, "For servers, a path below their --save-root")
      ->required();
  command.add_flag("--incremental", arguments->save.incremental,
                   "Write only what changed since DIR's last save");
  auto* weights = command.add_flag("--weights-only", arguments->save.weights_only,
                                   "An export for serving, without optimizer state");
  AddMinScore(command, arguments->save.min_score)->needs(weights);
  AddMemory(command, arguments->store.memory_bytes);
  AddConnection(command, arguments->store);
  command.callback([&action, arguments] {
    action = [arguments] {
      return SaveStore(arguments->store, arguments->directory, arguments->save);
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

void AddShrink(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<ShrinkArguments>();
  CLI::App& command =
      *app.add_subcommand("shrink", "Advance the expiry clock, and drop stale rows");
  command
      .add_option("STORE", arguments->store.location,
                  "The data directory of a stopped store, or grpc://host:port,host:port")
      ->required();
  command.add_option("VARIABLE", arguments->variables, "Default: every sparse one")->take_all();
  command
      .add_option("--now", arguments->options.now,
                  "Where the clock goes, such as a day's number (default: one on)")
      ->check(Between(0, 1e18));
  AddMinNorm(command, arguments->options.min_norm);
  AddMemory(command, arguments->store.memory_bytes);
  AddConnection(command, arguments->store);
  command.callback(
      [&action, arguments] { action = [arguments] { return ShrinkStore(*arguments); }; });
}

}  // namespace

void AddStoreCommands(CLI::App& app, Action& action) {
  for (const auto add : {AddInspect, AddSave, AddVerify, AddShrink}) add(app, action);
}

}  // namespace sparsekv
