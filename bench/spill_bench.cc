// Benchmarks of a server with the default durability: its memory while it spills, and its recovery.
#include <algorithm>

#include "bench/harness.h"

namespace sparsekv {
namespace {

// docs/operations.md allows a server this much beside its budget.
constexpr size_t kAllowanceBytes = 128 * kMiB;

void ReportPeak(const Line& line, const std::string& column, const Served& served, size_t budget) {
  const auto peak = static_cast<double>(MemoryBytes(served.server.process().pid(), "VmHWM"));
  line.Report(column, {peak / kMiB}, AtMost(static_cast<double>(budget + kAllowanceBytes) / kMiB));
}

void RunPhases() {
  constexpr uint32_t kDim = 128;
  constexpr size_t kBudget = 256 * kMiB;
  constexpr size_t kSpilledRows = 10 * kBudget / (kDim * sizeof(float));
  constexpr int kSteps = 100;
  const TempDir dir;
  const Served served(
      {"--dir", dir / "data", "--memory", std::to_string(kBudget), "--save-root", dir.path()});
  const auto phase = [&](const std::string& name, const Work& work) {
    const Line line{"Phase", name};
    line.Report("Seconds", {SecondsOf(work)});
    ReportPeak(line, "Most resident so far, MiB", served, kBudget);
  };

  const SparseVariable emb(*served.client, "emb");
  Batches batches(kSpilledRows);
  const Floats gradients = BatchGradients(kDim);
  Floats rows(gradients.size());
  const auto train = [&] {
    for (int step = 0; step < kSteps; ++step) {
      const KeySpan keys = batches.Next();
      Must(emb.Pull(keys, rows));
      Must(emb.Push(keys, gradients));
    }
  };
  phase("Creating the rows by pushes", [&] { Fill(*served.client, kDim, kSpilledRows); });
  phase(fmt::format("{} uniform pulls and pushes", kSteps), train);
  const KeySpan sample = batches.Next();
  Floats saved_rows(rows.size());
  Must(emb.Pull(sample, saved_rows));
  phase("Saving, while training as much again", [&] {
    Store::PendingSave save = Must(served.client->StartSave(std::nullopt, "save", {}));
    train();
    Must(save.get());
  });
  phase("Loading", [&] { Must(served.client->LoadAll("save")); });
  Must(emb.Pull(sample, rows));
  Require(rows == saved_rows && Must(emb.Size()) == kSpilledRows,
          "the load differs from what was saved");
  phase("Training again", train);
}

void TrainAtTimesTheBudget(size_t times) {
  constexpr uint32_t kDim = 64;
  constexpr size_t kBudget = 32 * kMiB;
  const size_t rows = times * kBudget / ((kDim + 1) * sizeof(float));
  const TempDir dir;
  const Served served({"--dir", dir / "data", "--memory", std::to_string(kBudget)});
  const SparseVariable emb = Fill(*served.client, kDim, rows);
  ZipfTrainer trainer(kDim, rows);
  const Work step = [&] { trainer.Step(emb); };
  Timed(step, 1, 3)();
  const Line line{"A budget of 32 MiB", fmt::format("A table of {} times that", times)};
  line.Report("Thousand keys/s", {Timed(step, kBatchKeys / 1e3, 15)()});
  ReportPeak(line, "Most resident, MiB", served, kBudget);
}

// Trains until the log is about as long as it gets, which is just before a recovery point ends.
void TrainUntilTheWorstMoment(Store& store, const Work& step) {
  uint64_t last_peak = UINT64_MAX;
  uint64_t before = 0;
  // The first recovery point also covers the pushes that made the table.
  for (int points = 0;;) {
    step();
    const uint64_t now = Must(store.Stats()).log_bytes;
    if (now < before && ++points > 1) last_peak = before;
    if (now >= last_peak - last_peak / 30) return;
    before = now;
  }
}

void Recover(const std::string& name, size_t table_bytes, size_t budget) {
  constexpr uint32_t kDim = 64;
  const size_t rows = table_bytes / ((kDim + 1) * sizeof(float));
  const TempDir dir;
  Served served({"--dir", dir / "data", "--memory", std::to_string(budget)});
  const SparseVariable emb = Fill(*served.client, kDim, rows);
  ZipfTrainer trainer(kDim, rows);
  TrainUntilTheWorstMoment(*served.client, [&] { trainer.Step(emb); });
  const auto log_bytes = static_cast<double>(Must(served.client->Stats()).log_bytes);
  const KeySpan sample = trainer.Draw();
  Must(emb.Pull(sample, trainer.pulled));
  served.server.Kill();

  Floats recovered(trainer.pulled.size());
  const double seconds = SecondsOf([&] {
    served.server.Start();
    Must(emb.Pull(sample, recovered));
  });
  Require(recovered == trainer.pulled && Must(emb.Size()) == rows, "the recovery lost pushes");
  const Line line{"From kill -9 to serving", name};
  line.Report("Log, MiB", {log_bytes / kMiB});
  line.Report("Seconds", {seconds}, AtMost(20, 5));
}

}  // namespace

void SpillBenchmark() {
  RunPhases();
  for (const size_t times : {10, 100}) TrainAtTimesTheBudget(times);
}

void RecoveryBenchmark() {
  Recover("2 GB in memory", 2'000'000'000, 4 * kGiB);
  Recover("Ten times a budget of 256 MiB", 2560 * kMiB, 256 * kMiB);
}

}  // namespace sparsekv
