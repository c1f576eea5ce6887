#include <csignal>

#include "base/interrupt.h"
#include "tools/bench/traffic.h"
#include "tools/common/flags.h"

namespace sparsekv {
namespace {

constexpr const char* kStoreHelp =
    "A save, the data directory of a stopped store, or grpc://host:port,host:port";

std::atomic<bool> interrupted = false;

// The first Ctrl-C, or a closed pipe, lets the command remove its scratch files.
Action Tidily(Action action) {
  return [action = std::move(action)] {
    struct sigaction handling{};
    handling.sa_handler = [](int) { interrupted = true; };
    sigaction(SIGTERM, &handling, nullptr);
    handling.sa_flags = SA_RESETHAND;
    sigaction(SIGINT, &handling, nullptr);
    std::signal(SIGPIPE, SIG_IGN);
    const auto check = [] { return interrupted.load(); };
    const InterruptScope scope(check);
    return action();
  };
}

void AddStreamedStore(CLI::App& command, StoreArgument& store,
                      const std::string& help = kStoreHelp) {
  command.add_option("STORE", store.location, help)->required();
  AddSize(command, "--memory", store.memory_bytes, "For the whole command (default: 512MiB)");
  command.add_option("--scratch", store.scratch,
                     "Where rows wait meanwhile (default: TMPDIR, or /tmp)");
  AddConnection(command, store);
}

void AddKeys(CLI::App& command, KeyKind& kind) {
  AddChoice(command, "--keys", kind, {{"id", KeyKind::kId}, {"text", KeyKind::kText}},
            "Keys are 64-bit integers (the default), or text to hash");
}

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
  AddStreamedStore(command, arguments->store);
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
    if (arguments->watch_seconds == 0) action = Tidily(action);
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
  command.add_flag("--allow-jump", arguments->options.allow_jump,
                   "Accept a --now that is over 1,000 times the clock");
  AddMinNorm(command, arguments->options.min_norm);
  AddMemory(command, arguments->store.memory_bytes);
  AddConnection(command, arguments->store);
  command.callback(
      [&action, arguments] { action = [arguments] { return ShrinkStore(*arguments); }; });
}

void AddGet(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<GetArguments>();
  CLI::App& command = *app.add_subcommand("get", "Print some keys' rows, or a dense variable");
  AddStreamedStore(command, arguments->store);
  command.add_option("VARIABLE", arguments->variable)->required();
  // CLI11 would take a word such as [CLS] apart.
  command.allow_extras()->footer("After VARIABLE come the keys.");
  AddKeys(command, arguments->key_kind);
  command.add_option("--columns", arguments->columns, "Such as weights,sum (default: weights)")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->take_all();
  command.callback([&action, &command, arguments] {
    bool literal = false;
    for (const std::string& word : command.remaining()) {
      if (word == "--" && !std::exchange(literal, true)) continue;
      if (!literal && word.starts_with("--")) throw CLI::ExtrasError({word});
      arguments->keys.push_back(word);
    }
    action = Tidily([arguments] { return Get(*arguments); });
  });
}

void AddDump(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<FileArguments>();
  CLI::App& command = *app.add_subcommand("dump", "Write a variable in another system's format");
  AddStreamedStore(command, arguments->store);
  command.add_option("VARIABLE", arguments->variable)->required();
  command.add_option("FILE", arguments->path, "- is standard output, and .gz compresses")
      ->required();
  AddChoice(command, "--format", arguments->file.kind, FileKinds(), "Default: told from the name");
  command.add_option("--shards", arguments->file.paddle_shards, "The shard_num of Paddle's table")
      ->capture_default_str();
  command.callback(
      [&action, arguments] { action = Tidily([arguments] { return Dump(*arguments); }); });
}

void AddLoad(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<FileArguments>();
  CLI::App& command = *app.add_subcommand("load", "Replace a variable's rows with a file's");
  AddStreamedStore(command, arguments->store,
                   std::string(kStoreHelp) + "; one that does not exist becomes a save");
  command.add_option("VARIABLE", arguments->variable)->required();
  command
      .add_option("FILE", arguments->path,
                  "A file, a save, a checkpoint of Paddle's, or - for standard input")
      ->required();
  AddChoice(command, "--format", arguments->file.kind, FileKinds(),
            "Default: told from the content");
  AddKeys(command, arguments->file.keys);
  command.add_option("--source", arguments->source, "The variable's name in a save, if it differs");
  command
      .add_option("--dim", arguments->file.dim,
                  "The weights in a row, where Paddle's files do not show it")
      ->check(Between(1, kMaxDim));
  AddTable(command, arguments->table);
  command.callback(
      [&action, arguments] { action = Tidily([arguments] { return Load(*arguments); }); });
}

void AddDiff(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<DiffArguments>();
  CLI::App& command = *app.add_subcommand("diff", "Compare two stores' weights and state");
  AddStreamedStore(command, arguments->first);
  command.add_option("OTHER", arguments->second, "Another store")->required();
  command.add_option("--variable", arguments->variable, "Only this one");
  command
      .add_option("--tolerance", arguments->tolerance,
                  "How far two values may be apart (default: every bit counts)")
      ->check(Between(0, 1e300));
  command.add_flag("--weights-only", arguments->weights_only, "Leave out state and counters");
  command.callback(
      [&action, arguments] { action = Tidily([arguments] { return Diff(*arguments); }); });
}

void AddBench(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<BenchArguments>();
  CLI::App& command = *app.add_subcommand("bench", "Measure a store's rates and latencies");
  command.add_option("STORE", arguments->store.location,
                     "grpc://host:port,host:port, or a data directory (default: this process's "
                     "memory)");
  const auto add = [&](const char* flag, auto& value, double low, double high, const char* help) {
    command.add_option(flag, value, help)->check(Between(low, high))->capture_default_str();
  };
  add("--rows", arguments->rows, 1, Traffic::kMaxRows, "Of the variable that it fills first");
  add("--dim", arguments->dim, 1, kMaxDim, "The weights in a row");
  add("--batch", arguments->batch, 1, 1 << 24, "The keys in a call");
  add("--threads", arguments->threads, 1, 256, "Each has one call in flight");
  add("--zipf", arguments->skew, 0, 3, "The skew of the keys, such as 0.99; 0 is uniform");
  add("--seconds", arguments->seconds, 0.001, 86400, "Of pulls, and again of pushes");
  command.add_flag("--json", arguments->json, "Print JSON");
  AddTable(command, arguments->table);
  AddWireDType(command, arguments->store);
  AddMemory(command, arguments->store.memory_bytes);
  AddConnection(command, arguments->store);
  command.callback(
      [&action, arguments] { action = Tidily([arguments] { return Bench(*arguments); }); });
}

}  // namespace

void AddStoreCommands(CLI::App& app, Action& action) {
  for (const auto add :
       {AddInspect, AddGet, AddDump, AddLoad, AddDiff, AddSave, AddVerify, AddShrink, AddBench})
    add(app, action);
}

}  // namespace sparsekv
