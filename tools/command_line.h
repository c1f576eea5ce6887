// The `sparsekv` command, which puts the families of subcommands together.
#pragma once

namespace sparsekv {

// Parses the arguments, runs a subcommand, and returns the exit status.
int RunCommandLine(int argc, const char* const* argv);

}  // namespace sparsekv
