// The flags of `sparsekv bench`.
#include "tools/bench/bench.h"
#include "tools/bench/traffic.h"
#include "tools/common/flags.h"

namespace sparsekv {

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
      [&action, arguments] { action = Interruptible([arguments] { return Bench(*arguments); }); });
}

}  // namespace sparsekv
