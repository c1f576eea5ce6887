// Compares sparsekv with plain RocksDB and with the disk, on a table ten times the memory budget.
#include <nlohmann/json.hpp>

#include <algorithm>

#include "bench/parity.h"
#include "engine/engine.h"

namespace sparsekv {
namespace {

constexpr int kRounds = 5;
// The cache is warm after this many steps. The miss rate still falls afterwards, but slowly.
constexpr int kWarmingSteps = 2500;

// One side's rounds. A round lasts until the compactions that it has caused have ended.
class Rounds {
 public:
  void Run(const Work& step, double seconds) {
    double spent = 0;
    double steps = 0;
    for (; spent < seconds; ++steps) spent += SecondsOf(step);
    spent += WaitUntilIdle();
    rates_.push_back(steps * kBatchKeys / 1e3 / spent);
    steps_ += steps;
    seconds_ += spent;
  }

  const Series& rates() const { return rates_; }
  double seconds() const { return seconds_; }
  // A median would leave out the few rounds that have a large compaction.
  double mean_steps_per_second() const { return steps_ / seconds_; }

 private:
  Series rates_;
  double steps_ = 0;
  double seconds_ = 0;
};

VariableStats StatsOf(Store& store) { return Must(store.Stats("emb")).variables[0]; }

void CountMisses(Store& store, ZipfTrainer& trainer, uint32_t dim) {
  constexpr int kSteps = 500;
  const VariableStats before = StatsOf(store);
  double distinct = 0;
  double best = 0;
  double in_memory = 0;
  for (int step = 0; step < kSteps; ++step) {
    trainer.Step({store, "emb"});
    const std::span<const uint64_t> ranks = trainer.DistinctRanks();
    const uint64_t rows = StatsOf(store).rows_in_memory;
    distinct += static_cast<double>(ranks.size());
    best += static_cast<double>(ranks.end() - std::ranges::lower_bound(ranks, rows));
    in_memory += static_cast<double>(rows) / kSteps;
  }
  const auto missed = static_cast<double>(StatsOf(store).disk_lookups - before.disk_lookups);
  const Line line{"Percent of distinct keys missed", fmt::format("Dim {}", dim)};
  line.Report("Percent of rows in memory", {100 * in_memory / kRows});
  line.Report("sparsekv", {100 * missed / distinct});
  line.Report("Best fixed choice", {100 * best / distinct});
  line.Report("Points more", {100 * (missed - best) / distinct}, AtMost(5, 2));
}

// Returns thousands of misses a second.
double Compare(uint32_t dim, bool direct_reads) {
  const TempDir dir;
  const size_t budget = TenthOf(kRows, dim);
  NamedPeers peers;
  peers.emplace_back("RocksDB",
                     peers::RocksDb(PeerShape(dim), {dir / "peer", budget, direct_reads}));
  const auto store = Must(
      Engine::Open({.dir = dir / "data", .memory_bytes = budget, .durability = Durability::kNone},
                   {.direct_reads = direct_reads}));
  {
    const auto whole = Must(LargeScaleKV::Open({}));
    Fill(*whole, dim);
    CopyRows(*whole, dim, peers);
    Must(whole->SaveAll(dir / "save"));
  }
  Must(store->LoadAll(dir / "save"));
  std::filesystem::remove_all(dir / "save");
  RequireParity(*store, dim, peers);

  const SparseVariable emb(*store, "emb");
  ZipfTrainer ours(dim, kRows);
  ZipfTrainer theirs(dim, kRows);
  const Work our_step = [&] { ours.Step(emb); };
  const Work their_step = [&] {
    const KeySpan keys = theirs.Draw();
    peers[0].second->Pull(keys, theirs.pulled.data());
    peers[0].second->Push(keys, theirs.gradients.data());
  };
  for (int step = 0; step < kWarmingSteps; ++step) our_step();
  // RocksDB replaces what it has in memory much sooner, so it needs less warming.
  for (int step = 0; step < kWarmingSteps / 20; ++step) their_step();
  WaitUntilIdle();

  const uint64_t misses_before = StatsOf(*store).disk_lookups;
  Rounds our_rounds;
  Rounds their_rounds;
  for (int round = 0; round < kRounds; ++round) {
    // Our rounds are longer, so that together they include a merge of the whole table.
    our_rounds.Run(our_step, direct_reads ? 4 : 10);
    their_rounds.Run(their_step, 4);
  }
  const auto misses = static_cast<double>(StatsOf(*store).disk_lookups - misses_before);
  const Line line{"Thousand keys/s",
                  fmt::format("Dim {}, {}", dim, direct_reads ? "direct reads" : "page cache")};
  line.Report("sparsekv", our_rounds.rates());
  line.Report("RocksDB", their_rounds.rates());
  line.Report("Ratio of the means",
              {our_rounds.mean_steps_per_second() / their_rounds.mean_steps_per_second()},
              direct_reads ? std::nullopt : std::optional(AtLeast(7, 12)));
  if (!direct_reads) CountMisses(*store, ours, dim);
  return misses / 1e3 / our_rounds.seconds();
}

// Returns thousands of reads a second.
double RandomReadsOfTheDisk() {
  const TempDir dir;
  const Process fio({"/usr/bin/env", "fio", "--name=reads", "--directory=" + dir.path().native(),
                     "--size=1G", "--rw=randread", "--bs=4k", "--direct=1", "--ioengine=libaio",
                     "--iodepth=32", "--time_based", "--runtime=10", "--output-format=json"});
  std::string output;
  while (const std::optional<std::string> line = fio.ReadLine()) output += *line;
  return nlohmann::json::parse(output).at("jobs").at(0).at("read").at("iops").get<double>() / 1e3;
}

}  // namespace

void DiskBenchmark() {
  const double cached = Compare(16, /*direct_reads=*/false);
  Compare(64, /*direct_reads=*/false);
  const double direct = Compare(16, /*direct_reads=*/true);
  const double disk = RandomReadsOfTheDisk();
  const Line line{"Thousand misses/s", "Dim 16"};
  line.Report("Direct reads", {direct});
  line.Report("Page cache", {cached});
  line.Report("fio", {disk});
  line.Report("Percent of the lesser", {100 * direct / std::min(cached, disk)}, AtLeast(50, 80));
}

}  // namespace sparsekv
