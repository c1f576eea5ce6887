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

}  // namespace

int RunCommandLine(int argc, const char* const* argv) {
  CLI::App app("A storage engine and parameter server for very large embedding tables", "sparsekv");
  app.set_version_flag("--version", "sparsekv " SPARSEKV_VERSION);
  app.require_subcommand(1);
  app.option_defaults()->take_last();
  const std::vector<std::string> trainer = TakeTrainerCommand(argc, argv);
  Action action;
  // --help lists the subcommands in this order.
  for (const auto add : {AddServe, AddStatus, AddTrain, AddOfflineCommands, AddBench})
    add(app, action);
  AddLaunch(app, action, trainer);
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
