// The subcommands. Results go to standard output, and progress to standard error.
#pragma once

#include "engine/engine.h"
#include "formats/examples/examples.h"
#include "formats/file_kinds.h"
#include "sparsekv/communicator.h"
#include "sparsekv/server.h"
#include "tools/common/open_store.h"
#include "tools/common/table_options.h"
#include "tools/train/factorization_machine.h"

namespace sparsekv {

struct ServeArguments {
  LargeScaleKV::Options store;
  Tuning tuning;
  Server::Options server;
  std::string token_file;
};
// Returns after SIGTERM or SIGINT. Call it before starting any thread.
Status Serve(const ServeArguments& arguments);

struct LaunchArguments {
  uint32_t servers = 1;
  uint32_t trainers = 1;
  std::string dir;
  std::vector<std::string> server_flags;
  std::vector<std::string> command;
};
// Call it before starting any thread. It returns in another process, whose exit is passed on.
Status Launch(const LaunchArguments& arguments);

struct TrainArguments {
  DataOptions data;
  StoreArgument store;
  std::optional<Communicator::Mode> mode;
  uint32_t threads = 1;
  uint32_t geo_steps = Communicator::Options().geo_steps;
  bool factorize = true;
  uint32_t dim = 8;
  TableOptions table;
  uint64_t shrink_every = 0;
  double min_norm = 0;
  uint32_t epochs = 3;
  size_t batch = 256;
  size_t shuffle = 262144;
  uint64_t seed = 0;
  std::string load;
  std::string save;
  std::string serving_export;
  std::string dump_fields;
  uint64_t dump_interval = 1;
  RareIds rare;
  std::optional<double> min_score;
  bool json = false;
};
Status Train(const TrainArguments& arguments);

// With `watch_seconds` above 0, it repeats until it fails.
Status Inspect(const StoreArgument& store, bool json, double watch_seconds);
Status SaveStore(const StoreArgument& store, const std::string& directory,
                 const SaveOptions& options);
Status VerifyDirectory(const std::string& directory);

struct FileArguments {
  StoreArgument store;
  std::string variable;
  std::string path;
  FileOptions file;
  // For a load.
  TableOptions table;
  std::string source;
};
Status Dump(const FileArguments& arguments);
Status Load(const FileArguments& arguments);

struct GetArguments {
  StoreArgument store;
  std::string variable;
  std::vector<std::string> keys;
  KeyKind key_kind = KeyKind::kId;
  std::vector<std::string> columns{std::string(kWeights)};
};
Status Get(const GetArguments& arguments);

struct DiffArguments {
  StoreArgument first;
  std::string second;  // With the first's settings.
  std::string variable;
  std::optional<double> tolerance;
  bool weights_only = false;
};
// Fails if they differ.
Status Diff(const DiffArguments& arguments);

struct ShrinkArguments {
  StoreArgument store;
  std::vector<std::string> variables;
  ShrinkOptions options;
};
Status ShrinkStore(const ShrinkArguments& arguments);

struct BenchArguments {
  StoreArgument store;
  uint64_t rows = 1'000'000;
  uint32_t dim = 16;
  TableOptions table;
  size_t batch = 4096;
  uint32_t threads = 1;
  double skew = 0;
  double seconds = 5;
  bool json = false;
};
// Uses a variable of its own, and drops it afterwards.
Status Bench(const BenchArguments& arguments);

// Parses the arguments, runs a subcommand, and returns the exit status.
int RunCommandLine(int argc, const char* const* argv);

}  // namespace sparsekv
