// Benchmarks of a store in this process: its speed against other hash tables, its memory per row,
// and its pauses as it grows.
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "bench/parity.h"

namespace sparsekv {
namespace {

constexpr const char* kRates = "M keys/s";

enum class Call : uint8_t { kPull, kPush, kPullAndPush };

struct Case {
  uint32_t dim;
  Call call;
  double skew;
  Batches batches;

  Line line() const {
    constexpr std::array kNames{"Pull", "Push", "Pull and push"};
    return {kRates, fmt::format("{}, dim {}, {}", kNames.at(static_cast<size_t>(call)), dim,
                                skew == 0 ? "uniform" : "Zipf")};
  }

  // Each trial has its own arrays, and its own position in the batches.
  Trial TrialOf(Store& store) const {
    const SparseVariable emb(store, "emb");
    if (call == Call::kPullAndPush) {
      return Timed([plan = StepPlan(store), own = batches, rows = BatchGradients(dim),
                    gradients = BatchGradients(dim)]() mutable {
        PullAndPush(plan, own.Next(), rows, gradients);
      });
    }
    return Timed([emb, call = call, own = batches, rows = BatchGradients(dim)]() mutable {
      Must(call == Call::kPush ? emb.Push(own.Next(), rows) : emb.Pull(own.Next(), rows));
    });
  }
  Trial TrialOf(peers::Peer& peer) const {
    return Timed([&peer, call = call, own = batches, rows = BatchGradients(dim),
                  gradients = BatchGradients(dim)]() mutable {
      const KeySpan keys = own.Next();
      if (call != Call::kPush) peer.Pull(keys, rows.data());
      if (call != Call::kPull) peer.Push(keys, gradients.data());
    });
  }
};

std::vector<Call> SingleCalls() { return {Call::kPull, Call::kPush}; }

std::vector<Case> Cases(uint32_t dim, const std::vector<Call>& calls,
                        std::initializer_list<double> skews, uint64_t seed = 1) {
  std::vector<Case> cases;
  for (const double skew : skews) {
    const Batches batches(kRows, skew, seed);
    for (const Call call : calls) cases.push_back({dim, call, skew, batches});
  }
  return cases;
}

// `judge` gets sparsekv's rates, and those of the fastest peer.
void Compare(const std::vector<Call>& calls, std::initializer_list<double> skews,
             const std::function<void(const peers::Shape&, NamedPeers&)>& add_peers,
             const std::function<void(const Case&, const Series&, const Series&)>& judge) {
  for (const uint32_t dim : {16, 64}) {
    const auto store = Must(LargeScaleKV::Open({}));
    Fill(*store, dim);
    NamedPeers peers;
    add_peers(PeerShape(dim), peers);
    CopyRows(*store, dim, peers);
    RequireParity(*store, dim, peers);
    for (const Case& work : Cases(dim, calls, skews)) {
      std::vector<Line::Side> sides{{"sparsekv", work.TrialOf(*store)}};
      for (const auto& [name, peer] : peers) sides.push_back({name, work.TrialOf(*peer)});
      const std::vector<Series> rates = work.line().Alternate(sides);
      judge(work, rates[0], std::ranges::max(std::span(rates).subspan(1), {}, Median));
    }
  }
}

std::vector<int> AllowedCores() {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  return cores;
}

// Runs the trials at once, each on a core of its own, and adds up their rates.
Trial Pinned(std::vector<Trial> trials) {
  return [trials = std::move(trials)] {
    const std::vector<int> cores = AllowedCores();
    Require(cores.size() >= trials.size(), "there are too few cores");
    std::vector<std::future<double>> threads;
    for (const int core : std::span(cores).first(trials.size())) {
      threads.push_back(std::async(std::launch::async, [core, &trial = trials[threads.size()]] {
        cpu_set_t one{};
        CPU_SET(core, &one);
        Require(sched_setaffinity(0, sizeof one, &one) == 0, "cannot pin a thread");
        return trial();
      }));
    }
    double rate = 0;
    for (std::future<double>& thread : threads) rate += thread.get();
    return rate;
  };
}

}  // namespace

void MapsBenchmark() {
  Compare(
      SingleCalls(), {0, kZipf},
      [](const peers::Shape& shape, NamedPeers& all) {
        all.emplace_back("libcuckoo", peers::Libcuckoo(shape));
        all.emplace_back("flat_hash_map", peers::FlatHashMap(shape));
        all.emplace_back("unordered_map", peers::UnorderedMap(shape));
      },
      [](const Case& work, const Series& ours, const Series& best) {
        work.line().Report("Times the best", Ratios(ours, best), AtLeast(2, 3));
      });
}

void PrefetchBenchmark() {
  Compare(
      {Call::kPullAndPush, Call::kPull, Call::kPush}, {0, kZipf},
      [](const peers::Shape& shape, NamedPeers& all) {
        all.emplace_back("Prefetching flat_hash_map", peers::PrefetchingFlatHashMap(shape));
      },
      [](const Case& work, const Series& ours, const Series& theirs) {
        work.line().Report(
            "Ratio", Ratios(ours, theirs),
            work.call == Call::kPullAndPush ? std::optional(AtLeast(1.1, 1.5)) : std::nullopt);
      });
}

void GatherBenchmark() {
  // Finds the inverse of KeyOfRow's multiplier modulo 2^64, by Newton's method. Each iteration
  // doubles the number of correct bits.
  uint64_t inverse = 1;
  while (KeyOfRow(inverse) != 1) inverse *= 2 - KeyOfRow(inverse);
  Compare(
      SingleCalls(), {0},
      [&](const peers::Shape& shape, NamedPeers& all) {
        all.emplace_back("Plain array", peers::PlainArray(shape, inverse));
      },
      [](const Case& work, const Series& ours, const Series& limit) {
        work.line().Report("Percent", Ratios(ours, limit, 100));
      });
}

void ThreadsBenchmark() {
  const size_t most_threads = std::bit_floor(std::clamp<size_t>(AllowedCores().size(), 2, 16));
  for (const uint32_t dim : {16, 64}) {
    const auto store = Must(LargeScaleKV::Open({}));
    Fill(*store, dim);
    std::vector<std::vector<Case>> by_thread;
    for (size_t seed = 1; seed <= most_threads; ++seed) {
      by_thread.push_back(Cases(dim, SingleCalls(), {0, kZipf}, seed));
    }
    for (size_t i = 0; i < by_thread[0].size(); ++i) {
      std::vector<Line::Side> sides;
      for (size_t threads = most_threads; threads > 0; threads /= 2) {
        std::vector<Trial> trials(threads);
        for (size_t t = 0; t < threads; ++t) trials[t] = by_thread[t][i].TrialOf(*store);
        sides.push_back({fmt::format("{} thread{}", threads, threads > 1 ? "s" : ""),
                         Pinned(std::move(trials))});
      }
      const Line line = by_thread[0][i].line();
      const std::vector<Series> rates = line.Alternate(sides);
      line.Report("2 over 1", Ratios(rates[rates.size() - 2], rates.back()), AtLeast(1.5, 1.9));
    }
  }
}

void FootprintBenchmark() {
  for (const uint32_t dim : {16, 64}) {
    const Line line{"Bytes a row", fmt::format("Dim {}", dim)};
    double worst = 0;
    for (const size_t rows : {7'000'000, 10'000'000, 13'000'000}) {
      const uint64_t before = MemoryBytes(getpid(), "VmRSS");
      const auto store = Must(LargeScaleKV::Open({}));
      Fill(*store, dim, rows);
      const auto bytes = static_cast<double>(MemoryBytes(getpid(), "VmRSS") - before);
      const double overhead = bytes / static_cast<double>(rows) - (dim + 1) * 4.0;
      line.Report(fmt::format("{}M rows", rows / 1'000'000), {overhead});
      worst = std::max(worst, overhead);
    }
    line.Report("Worst", {worst}, AtMost(32, 24));
  }
}

void GrowthBenchmark() {
  constexpr uint32_t kDim = 16;
  constexpr size_t kGrownRows = 50'000'000;
  const Floats gradients = BatchGradients(kDim);
  Series medians;
  Series slowest;
  for (int trial = 0; trial < 3; ++trial) {
    TouchFreeMemory(6 * kGiB);
    const auto store = Must(LargeScaleKV::Open({}));
    const SparseVariable emb = Create(*store, kDim);
    Series times;
    ForEachBatchOfRows(kGrownRows, [&](KeySpan keys) {
      times.push_back(1000 * SecondsOf([&] {
                        Must(emb.Push(keys, std::span(gradients).first(keys.size() * kDim)));
                      }));
    });
    Require(Must(emb.Size()) == kGrownRows, "the store lost rows");
    medians.push_back(Median(times));
    slowest.push_back(std::ranges::max(std::span(times).subspan(1)));
  }
  const Line line{"Milliseconds", "A batch of new keys"};
  line.Report("Median", medians);
  line.Report("Slowest after the first", slowest, AtMost(20, 5));
}

}  // namespace sparsekv
