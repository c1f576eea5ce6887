// Checks that the costs of a table that has spilled follow the work: the bytes that it writes, its
// incremental saves, its passes over all rows, and its number of variables.
#include <unistd.h>

#include <fstream>

#include "bench/harness.h"
#include "table/row.h"

namespace sparsekv {
namespace {

constexpr uint32_t kDim = 64;

std::unique_ptr<LargeScaleKV> OpenWithATenth(const TempDir& dir, size_t rows, uint32_t dim) {
  return Must(LargeScaleKV::Open(
      {.dir = dir / "data", .memory_bytes = TenthOf(rows, dim), .durability = Durability::kNone}));
}

void SaveFromMemory(const std::string& save, size_t rows, uint32_t dim) {
  const auto whole = Must(LargeScaleKV::Open({}));
  Fill(*whole, dim, rows);
  Must(whole->SaveAll(save));
}

double BytesWritten() {
  std::ifstream io("/proc/self/io");
  std::string name;
  double bytes = 0;
  while (io >> name >> bytes && name != "wchar:") {
  }
  return bytes;
}

// In a steady state, each miss brings in a row that is then pushed, and that evicts another.
void CountBytesWritten() {
  constexpr uint32_t kSmallDim = 16;
  constexpr size_t kTableRows = kRows / 4;
  const TempDir dir;
  const auto store = OpenWithATenth(dir, kTableRows, kSmallDim);
  const SparseVariable emb = Fill(*store, kSmallDim, kTableRows);
  ZipfTrainer trainer(kSmallDim, kTableRows);
  const auto misses = [&] { return Must(store->Stats("emb")).variables[0].disk_lookups; };
  WaitUntilIdle();
  const uint64_t misses_before = misses();
  const double bytes_before = BytesWritten();
  uint64_t most_bytes = 0;
  while (misses() - misses_before < 3 * kTableRows) {
    trainer.Step(emb);
    most_bytes = std::max(most_bytes, Must(store->Stats()).disk_bytes);
  }
  WaitUntilIdle();
  const double record_bytes = sizeof(Row) + (kSmallDim + 1) * sizeof(float);
  const double evicted = static_cast<double>(misses() - misses_before) * record_bytes;
  Line{"Costs", "Bytes written for each byte evicted"}.Report(
      "Result", {(BytesWritten() - bytes_before) / evicted}, AtMost(6, 3));
  Line{"Costs", "The most bytes in RocksDB for each byte of the table"}.Report(
      "Result", {static_cast<double>(most_bytes) / (kTableRows * record_bytes)});
}

void SaveAnIncrement(Store& store, const TempDir& dir) {
  const SparseVariable emb(store, "emb");
  const Floats gradients = BatchGradients(kDim);
  const double full = SecondsOf([&] { Must(store.SaveAll(dir / "later")); });
  Series percents;
  for (size_t trial = 0; trial < 3; ++trial) {
    ForEachBatchOfRows(kRows / 100, [&](KeySpan keys) {
      Must(emb.Push(keys, std::span(gradients).first(keys.size() * kDim)));
    });
    // Pulls of other rows send the changed ones to disk.
    Floats pulled(gradients.size());
    Traffic others(kRows, 0, trial);
    std::vector<Key> keys(kBatchKeys);
    for (size_t step = 0; step < kRows / 20 / kBatchKeys; ++step) {
      for (Key& key : keys) key = others.NextKey();
      for (int use = 0; use < 8; ++use) Must(emb.Pull(keys, pulled));
    }
    WaitUntilIdle();
    percents.push_back(
        100 / full * SecondsOf([&] { Must(store.SaveAll(dir / "later", {.incremental = true})); }));
  }
  Line{"Costs", "An increment after 1% of the rows change, percent of a full save's time"}.Report(
      "Result", percents, AtMost(10, 3));
  std::filesystem::remove_all(dir / "later");
}

constexpr std::array kPasses{"Load", "Scan", "Configure"};

// Returns the seconds of each of kPasses, with the compactions that it leaves.
std::array<double, kPasses.size()> TimePasses(size_t rows) {
  const TempDir dir;
  SaveFromMemory(dir / "save", rows, kDim);
  const auto store = OpenWithATenth(dir, rows, kDim);
  const auto timed = [](const Work& work) {
    sync();
    const double seconds = SecondsOf(work);
    return seconds + WaitUntilIdle();
  };
  const double load = timed([&] { Must(store->LoadAll(dir / "save")); });
  std::filesystem::remove_all(dir / "save");
  size_t seen = 0;
  const double scan = timed([&] {
    Must(SparseVariable(*store, "emb").Scan([&](KeySpan keys, auto) {
      seen += keys.size();
      return OkStatus();
    }));
  });
  Require(seen == rows, "the scan lost rows");
  if (rows == kRows) SaveAnIncrement(*store, dir);
  return {load, scan, timed([&] { Must(store->Configure("emb", {SGD{}})); })};
}

void CompareSizes() {
  std::array<Series, kPasses.size()> small;
  for (int trial = 0; trial < 3; ++trial) {
    const auto seconds = TimePasses(kRows / 10);
    for (size_t i = 0; i < kPasses.size(); ++i) small[i].push_back(seconds[i]);
  }
  const auto large = TimePasses(kRows);
  for (size_t i = 0; i < kPasses.size(); ++i) {
    const Line line{"Seconds", kPasses[i]};
    line.Report("1M rows", {Median(small[i])});
    line.Report("10M rows", {large[i]});
    line.Report("Ratio", {large[i] / Median(small[i])}, AtMost(13, 11));
  }
}

// Returns thousands of keys a second. Every step uses every variable.
double TrainVariables(size_t count) {
  constexpr size_t kAllRows = 4'000'000;
  constexpr size_t kStepKeys = 64'000;
  const size_t own_keys = kStepKeys / count;
  const TempDir dir;
  const auto store = OpenWithATenth(dir, kAllRows, kDim);
  std::vector<std::string> names(count);
  std::vector<Key> keys(kStepKeys);
  Floats rows(kStepKeys * kDim);
  const Floats gradients = RandomGradients(own_keys * kDim);
  std::vector<StepPlan::Lookup> lookups;
  for (size_t i = 0; i < count; ++i) {
    names[i] = fmt::format("emb{}", i);
    Must(store->CreateSparse(names[i], {.dim = kDim, .optimizer = RowwiseAdagrad{}}));
    lookups.push_back({names[i], std::span(keys).subspan(i * own_keys, own_keys),
                       std::span(rows).subspan(i * own_keys * kDim, own_keys * kDim)});
  }
  StepPlan plan(*store);
  const auto step = [&] {
    Must(plan.Pull(lookups));
    Must(plan.Push(std::vector(count, StepPlan::Gradient{gradients})));
  };
  for (size_t first = 0; first < kAllRows / count; first += own_keys) {
    for (size_t i = 0; i < kStepKeys; ++i) keys[i] = KeyOfRow(first + i % own_keys);
    step();
  }
  // Uniform keys miss as often in both cases. Zipf keys in small variables would miss more.
  Traffic traffic(kAllRows / count, 0, /*seed=*/1);
  const auto train = [&] {
    for (Key& key : keys) key = traffic.NextKey();
    step();
  };
  return Timed(train, kStepKeys / 1e3, 10)();
}

void CompareVariableCounts() {
  const double many = TrainVariables(1000);
  const double few = TrainVariables(10);
  const Line line{"Thousand keys/s", "4M rows, uniform keys"};
  line.Report("1,000 variables", {many});
  line.Report("10 variables", {few});
  line.Report("Ratio", {many / few}, AtLeast(0.8, 1));
}

}  // namespace

void DiskCostsBenchmark() {
  CountBytesWritten();
  CompareSizes();
  CompareVariableCounts();
}

}  // namespace sparsekv
