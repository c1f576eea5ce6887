// Compares sparsekv with plain RocksDB, on a table ten times the size of the memory budget.
#include <algorithm>
#include <ctime>
#include <thread>

#include "bench/parity.h"
#include "engine/engine.h"

namespace sparsekv {
namespace {

constexpr double kTrialSeconds = 4;
// The cache is warm after this many steps. The miss rate still falls afterwards, but slowly.
constexpr int kWarmingSteps = 2500;

// Waits until this process uses almost no CPU, so that one side's compactions do not run during the
// other's trial.
void WaitUntilIdle() {
  constexpr std::chrono::milliseconds kLook{100};
  for (int looks = 0; looks < 600; ++looks) {
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(kLook);
    if (std::clock() - before < CLOCKS_PER_SEC / 200) return;
  }
}

// Each step pulls and pushes newly drawn keys. A repeating cycle of batches would flatter a cache.
class Trainer {
 public:
  explicit Trainer(uint32_t dim) : gradients_(BatchGradients(dim)), rows_(gradients_.size()) {}

  void Step(const SparseVariable& emb) {
    Draw();
    Must(emb.Pull(keys_, rows_));
    Must(emb.Push(keys_, gradients_));
  }
  void Step(peers::Peer& peer) {
    Draw();
    peer.Pull(keys_, rows_.data());
    peer.Push(keys_, gradients_.data());
  }

  // The popularity ranks of the last step's distinct keys, most popular first.
  std::span<const uint64_t> DistinctRanks() {
    std::ranges::sort(ranks_);
    return {ranks_.begin(), std::unique(ranks_.begin(), ranks_.end())};
  }

 private:
  void Draw() {
    for (size_t i = 0; i < kBatchKeys; ++i)
      keys_[i] = KeyOfRow(traffic_.RowOfRank(ranks_[i] = traffic_.NextRank()));
  }

  Traffic traffic_{kRows, kZipf, /*seed=*/1};
  std::vector<uint64_t> ranks_ = std::vector<uint64_t>(kBatchKeys);
  std::vector<Key> keys_ = std::vector<Key>(kBatchKeys);
  Floats gradients_;
  Floats rows_;
};

void CountMisses(Store& store, const SparseVariable& emb, Trainer& trainer, uint32_t dim) {
  constexpr int kSteps = 200;
  const auto stats = [&] { return Must(store.Stats("emb")).variables[0]; };
  const VariableStats before = stats();
  double distinct = 0;
  double best = 0;
  for (int step = 0; step < kSteps; ++step) {
    trainer.Step(emb);
    const std::span<const uint64_t> ranks = trainer.DistinctRanks();
    distinct += static_cast<double>(ranks.size());
    best +=
        static_cast<double>(ranks.end() - std::ranges::lower_bound(ranks, stats().rows_in_memory));
  }
  const auto missed = static_cast<double>(stats().disk_lookups - before.disk_lookups);
  const Line line{"Percent of distinct keys missed", fmt::format("Dim {}", dim)};
  line.Report("Percent of rows in memory",
              {100.0 * static_cast<double>(before.rows_in_memory) / kRows});
  line.Report("sparsekv", {100 * missed / distinct});
  line.Report("Best fixed choice", {100 * best / distinct});
  line.Report("Points more", {100 * (missed - best) / distinct}, AtMost(5, 2));
}

void Compare(uint32_t dim, bool direct_reads) {
  const TempDir dir;
  const size_t budget = kRows * (dim + 1) * sizeof(float) / 10;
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
  const SparseVariable emb(*store, "emb");
  RequireParity(*store, dim, peers);

  Trainer ours(dim);
  Trainer theirs(dim);
  const Work their_step = [&] { theirs.Step(*peers[0].second); };
  for (int step = 0; step < kWarmingSteps; ++step) ours.Step(emb);
  // RocksDB replaces what it has in memory much sooner, so it needs less warming.
  for (int step = 0; step < kWarmingSteps / 10; ++step) their_step();

  const auto trial = [](Work step) {
    return After(WaitUntilIdle, Timed(std::move(step), kBatchKeys / 1e3, kTrialSeconds));
  };
  const Line line{"Thousand keys/s",
                  fmt::format("Dim {}, {}", dim, direct_reads ? "direct reads" : "page cache")};
  const auto rates = line.Alternate(
      {{"sparsekv", trial([&] { ours.Step(emb); })}, {"RocksDB", trial(their_step)}});
  line.Report("Ratio", Ratios(rates[0], rates[1]),
              direct_reads ? std::nullopt : std::optional(AtLeast(3, 6)));
  if (!direct_reads) CountMisses(*store, emb, ours, dim);
}

}  // namespace

void DiskBenchmark() {
  Compare(16, /*direct_reads=*/false);
  Compare(64, /*direct_reads=*/false);
  Compare(16, /*direct_reads=*/true);
}

}  // namespace sparsekv
