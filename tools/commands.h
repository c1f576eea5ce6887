// The subcommands. Results go to standard output, and progress to standard error.
#pragma once

#include "engine/engine.h"
#include "sparsekv/server.h"
#include "tools/examples.h"
#include "tools/open_store.h"

namespace sparsekv {

struct ServeArguments {
  LargeScaleKV::Options store;
  Tuning tuning;
  Server::Options server;
};
// Returns after SIGTERM or SIGINT. Call it before starting any thread.
Status Serve(const ServeArguments& arguments);

struct TrainArguments {
  DataOptions data;
  StoreArgument store;
  bool factorize = true;
  uint32_t dim = 8;
  double lr = 0.1;
  uint32_t epochs = 3;
  size_t batch = 256;
  size_t shuffle = 262144;
  uint64_t seed = 0;
  std::string load;
  std::string save;
  bool json = false;
};
Status Train(const TrainArguments& arguments);

Status Inspect(const StoreArgument& store, bool json);
Status SaveStore(const StoreArgument& store, const std::string& directory, bool incremental);
Status VerifyDirectory(const std::string& directory);

// Parses the arguments, runs a subcommand, and returns the exit status.
int RunCommandLine(int argc, const char* const* argv);

}  // namespace sparsekv
