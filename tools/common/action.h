// How a subcommand plugs into the command line. Each family of subcommands has Add functions that
// register its flags. When the user picks a subcommand, its callback stores an Action, which runs
// after parsing. Results go to standard output, and progress to standard error.
#pragma once

#include <functional>

#include "base/status.h"

// CLI11 is slow to compile, so only command_line.cc and each family's flags file include it.
namespace CLI {
class App;
}

namespace sparsekv {

using Action = std::function<Status()>;

// Wraps `action` so that SIGTERM, the first Ctrl-C or a closed pipe makes it fail instead of
// killing the process. It can then remove its scratch files.
Action Interruptible(Action action);

}  // namespace sparsekv
