// The flags of inspect, get, dump, load, diff, save, verify and shrink.
#include "formats/file_kinds.h"
#include "tools/common/flags.h"
#include "tools/offline/commands.h"

namespace sparsekv {
namespace {

constexpr const char* kStoreHelp =
    "A save, the data directory of a stopped store, the --dir of a launch that has ended, or "
    "grpc://host:port,host:port";

// Adds STORE and its flags, for a command that keeps within --memory by using scratch files.
void AddStoreWithScratch(CLI::App& command, StoreArgument& store,
                         const std::string& help = kStoreHelp) {
  command.add_option("STORE", store.location, help)->required();
  AddSize(command, "--memory", store.memory_bytes, "For the whole command (default: 512MiB)");
  command.add_option("--scratch", store.scratch,
                     "Where rows wait meanwhile (default: TMPDIR, or /tmp)");
  AddConnection(command, store);
}

// As AddStoreWithScratch, for a command that only reads.
void AddStoreToRead(CLI::App& command, StoreArgument& store) {
  AddStoreWithScratch(command, store);
  command.add_flag("--partial", store.partial, "Accept the directory of one of several servers");
}

template <typename Kind>
void AddKeys(CLI::App& command, Kind& kind) {
  AddChoice<Kind>(command, "--keys", kind, {{"id", KeyKind::kId}, {"text", KeyKind::kText}},
                  "Keys are 64-bit integers (the default), or text to hash");
}

// The arguments of inspect and save.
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
  AddStoreToRead(command, arguments->store);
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
    if (arguments->watch_seconds == 0) action = Interruptible(action);
  });
}

void AddSave(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<StoreCommand>();
  CLI::App& command = *app.add_subcommand("save", "Save all of a store's variables");
  command.add_option("STORE", arguments->store.location, kStoreHelp)->required();
  command
      .add_option("DIR", arguments->directory,
                  "A path or an s3:// URL; for servers, below their --save-root")
      ->required();
  command.add_flag("--incremental", arguments->save.incremental,
                   "Write only what changed since DIR's last save");
  auto* weights = command.add_flag("--weights-only", arguments->save.weights_only,
                                   "An export for serving, without optimizer state");
  AddMinScore(command, arguments->save.min_score)->needs(weights);
  AddChoice<std::optional<DType>>(
      command, "--dtype", arguments->save.dtype,
      {{"float32", DType::kFloat32},
       {"float16", DType::kFloat16},
       {"bfloat16", DType::kBFloat16},
       {"int8", DType::kInt8}},
      "With --weights-only, the sparse weights' type (default: as they are stored)");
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
  command.add_option("DIR", *directory, "A save, which may be in S3, or a data directory")
      ->required();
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

void AddGet(CLI::App& app, Action& action, const std::vector<std::string>& literal_words) {
  const auto arguments = std::make_shared<GetArguments>();
  CLI::App& command = *app.add_subcommand("get", "Print some keys' rows, or a dense variable");
  AddStoreToRead(command, arguments->store);
  command.add_option("VARIABLE", arguments->variable);
  // These two may come after "--" as well, so the callback checks that they were given.
  command.get_option("STORE")->required(false);
  // The keys are taken as unparsed extras, because CLI11 would split a word such as [CLS].
  command.allow_extras()->footer(
      "After VARIABLE come the keys. Put -- before any that start with a dash.");
  AddKeys(command, arguments->key_kind);
  command.add_option("--columns", arguments->columns, "Such as weights,sum (default: weights)")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->take_all();
  command.callback([&action, &command, arguments, literal_words] {
    arguments->keys = command.remaining();
    for (const std::string& word : arguments->keys) {
      if (word.starts_with("--")) throw CLI::ExtrasError({word});
    }
    auto literal = literal_words.begin();
    for (std::string* value : {&arguments->store.location, &arguments->variable}) {
      if (value->empty() && literal != literal_words.end()) *value = *literal++;
      if (value->empty())
        throw CLI::RequiredError(value == &arguments->variable ? "VARIABLE" : "STORE");
    }
    arguments->keys.insert(arguments->keys.end(), literal, literal_words.end());
    action = Interruptible([arguments] { return Get(*arguments); });
  });
}

void AddDump(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<FileArguments>();
  CLI::App& command = *app.add_subcommand("dump", "Write a variable in another system's format");
  AddStoreToRead(command, arguments->store);
  command.add_option("VARIABLE", arguments->variable)->required();
  command.add_option("FILE", arguments->path, "- is standard output, and .gz compresses")
      ->required();
  AddChoice(command, "--format", arguments->file.kind, FileKinds(), "Default: told from the name");
  command.add_option("--shards", arguments->file.paddle_shards,
                     "The shard_num of Paddle's table (default: 1000)");
  command.add_option("--names", arguments->file.names,
                     "The keys' texts, one on each line. The dump has those texts, in that order");
  command.callback(
      [&action, arguments] { action = Interruptible([arguments] { return Dump(*arguments); }); });
}

void AddLoad(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<FileArguments>();
  CLI::App& command = *app.add_subcommand("load", "Replace a variable's rows with a file's");
  AddStoreWithScratch(command, arguments->store,
                      "A save, the data directory of a stopped store, or "
                      "grpc://host:port,host:port; one that does not exist becomes a save");
  command.add_option("VARIABLE", arguments->variable)->required();
  command
      .add_option(
          "FILE", arguments->path,
          "A file, a save, a folder of parts, a checkpoint of Paddle's, or - for standard input")
      ->required();
  AddChoice(command, "--format", arguments->file.kind, FileKinds(),
            "Default: told from the content");
  AddKeys(command, arguments->file.keys);
  command.add_option(
      "--key-column", arguments->file.key_column,
      "The column or array with the keys: its name, a column's number from 0, or none");
  command.add_option("--names", arguments->file.names,
                     "For a file without keys: each row's text, one on each line");
  command.add_option(
      "--source", arguments->file.source,
      "The tensor, the column of vectors or the save's variable, if there are several");
  command.add_flag("--keep-first", arguments->file.keep_first,
                   "Of rows with the same id, load the first (default: an error)");
  command.add_option("--shards", arguments->file.paddle_shards,
                     "How many files Paddle's table has (default: told from the keys)");
  command
      .add_option("--dim", arguments->file.dim,
                  "The weights in a row, where Paddle's files do not show it")
      ->check(Between(1, kMaxDim));
  AddTable(command, arguments->table);
  command.callback(
      [&action, arguments] { action = Interruptible([arguments] { return Load(*arguments); }); });
}

void AddDiff(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<DiffArguments>();
  CLI::App& command = *app.add_subcommand("diff", "Compare two stores' weights and state");
  AddStoreToRead(command, arguments->first);
  command.add_option("OTHER", arguments->second, "Another store")->required();
  command.add_option("--variable", arguments->variable, "Only this one");
  command
      .add_option("--tolerance", arguments->tolerance,
                  "How far two values may be apart (default: every bit counts)")
      ->check(Between(0, 1e300));
  command.add_flag("--weights-only", arguments->weights_only, "Leave out state and counters");
  command.callback(
      [&action, arguments] { action = Interruptible([arguments] { return Diff(*arguments); }); });
}

}  // namespace

void AddOfflineCommands(CLI::App& app, Action& action,
                        const std::vector<std::string>& literal_words) {
  AddInspect(app, action);
  AddGet(app, action, literal_words);
  for (const auto add : {AddDump, AddLoad, AddDiff, AddSave, AddVerify, AddShrink})
    add(app, action);
}

}  // namespace sparsekv
