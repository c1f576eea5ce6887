#include "tools/command_line.h"

#include <CLI/CLI.hpp>

#include "tools/bench/bench.h"
#include "tools/offline/commands.h"
#include "tools/serve/commands.h"
#include "tools/train/train.h"

namespace sparsekv {
namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

// For launch and get, returns the words after "--", and lowers `argc` to hide them from CLI11. It
// would split a word such as [1,2], and ends a subcommand at "--".
std::vector<std::string> TakeLiteralWords(int& argc, const char* const* argv) {
  const std::string_view subcommand = argc > 1 ? argv[1] : "";
  if (subcommand != "launch" && subcommand != "get") return {};
  const char* const* end = argv + argc;
  const char* const* dashes = std::find(argv, end, std::string_view("--"));
  argc = static_cast<int>(dashes - argv);
  return {dashes == end ? end : dashes + 1, end};
}

}  // namespace

int RunCommandLine(int argc, const char* const* argv) {
  CLI::App app("A storage engine and parameter server for very large embedding tables", "sparsekv");
  app.set_version_flag("--version", "sparsekv " SPARSEKV_VERSION);
  app.require_subcommand(1);
  app.option_defaults()->take_last();
  const std::vector<std::string> literal_words = TakeLiteralWords(argc, argv);
  Action action;
  // --help lists the subcommands in this order.
  for (const auto add : {AddServe, AddStatus, AddResize, AddDrain, AddTrain}) add(app, action);
  AddOfflineCommands(app, action, literal_words);
  AddBench(app, action);
  AddLaunch(app, action, literal_words);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  Status status;
  try {
    status = action();
  } catch (const std::system_error& error) {
    // fmt throws this when standard output is closed or full.
    status = IoError("{}", error.what());
  }
  if (std::fflush(stdout) != 0) status.Update(IoError("cannot write to standard output"));
  if (!status.ok()) fmt::print(stderr, "sparsekv: {}\n", MessageOf(status));
  return status.ok() ? 0 : kFailure;
}

}  // namespace sparsekv
