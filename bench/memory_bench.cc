// A store in this process: speed beside other tables, and what its rows and its growth cost.
#include <pthread.h>
#include <unistd.h>

#include <algorithm>

#include "bench/parity.h"

namespace sparsekv {
namespace {

constexpr const char* kRates = "M keys/s";

struct Case {
  uint32_t dim;
  bool push;
  double skew;
  Batches batches;

  Line line() const {
    return {kRates, fmt::format("{}, dim {}, {}", push ? "Push" : "Pull", dim,
                                skew == 0 ? "uniform" : "Zipf")};
  }

  // Each has its own array, and its own place in the batches.
  Round RoundOf(const SparseVariable& emb) const {
    return Timed([&emb, push = push, own = batches, rows = BatchGradients(dim)]() mutable {
      Must(push ? emb.Push(own.Next(), rows) : emb.Pull(own.Next(), rows));
    });
  }
  Round RoundOf(peers::Peer& peer) const {
    return Timed([&peer, push = push, own = batches, rows = BatchGradients(dim)]() mutable {
      push ? peer.Push(own.Next(), rows.data()) : peer.Pull(own.Next(), rows.data());
    });
  }
};

std::vector<Case> Cases(uint32_t dim, std::initializer_list<double> skews, uint64_t seed = 1) {
  std::vector<Case> cases;
  for (const double skew : skews) {
    const Batches batches(kRows, skew, seed);
    for (const bool push : {false, true}) cases.push_back({dim, push, skew, batches});
  }
  return cases;
}

// `judge` gets sparsekv's rates, and those of the fastest peer.
void Compare(std::initializer_list<double> skews,
             const std::function<void(const peers::Shape&, NamedPeers&)>& add_peers,
             const std::function<void(const Line&, const Series&, const Series&)>& judge) {
  for (const uint32_t dim : {16, 64}) {
    const auto store = Must(LargeScaleKV::Open({}));
    const SparseVariable emb = Fill(*store, dim);
    NamedPeers peers;
    add_peers(PeerShape(dim), peers);
    CopyRows(*store, dim, peers);
    RequireParity(emb, dim, peers);
    for (const Case& work : Cases(dim, skews)) {
      std::vector<Line::Side> sides{{"sparsekv", work.RoundOf(emb)}};
      for (const auto& [name, peer] : peers) sides.push_back({name, work.RoundOf(*peer)});
      const std::vector<Series> rates = work.line().Alternate(sides);
      judge(work.line(), rates[0], std::ranges::max(std::span(rates).subspan(1), {}, Median));
    }
  }
}

// Runs the rounds at once, each on a core of its own, and adds up their rates.
Round Pinned(std::vector<Round> rounds) {
  return [rounds = std::move(rounds)] {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    std::vector<std::future<double>> threads;
    for (int core = 0; core < CPU_SETSIZE && threads.size() < rounds.size(); ++core) {
      if (!CPU_ISSET(core, &allowed)) continue;
      threads.push_back(std::async(std::launch::async, [core, &round = rounds[threads.size()]] {
        cpu_set_t one{};
        CPU_SET(core, &one);
        Require(sched_setaffinity(0, sizeof one, &one) == 0, "cannot pin a thread");
        return round();
      }));
    }
    Require(threads.size() == rounds.size(), "there are too few cores");
    double rate = 0;
    for (std::future<double>& thread : threads) rate += thread.get();
    return rate;
  };
}

}  // namespace

void MapsBenchmark() {
  Compare(
      {0, kZipf},
      [](const peers::Shape& shape, NamedPeers& all) {
        all.emplace_back("libcuckoo", peers::Libcuckoo(shape));
        all.emplace_back("flat_hash_map", peers::FlatHashMap(shape));
        all.emplace_back("unordered_map", peers::UnorderedMap(shape));
      },
      [](const Line& line, const Series& ours, const Series& best) {
        line.Report("Times the best", Ratios(ours, best), AtLeast(2, 3));
      });
}

void PrefetchBenchmark() {
  Compare(
      {0, kZipf},
      [](const peers::Shape& shape, NamedPeers& all) {
        all.emplace_back("Prefetching flat_hash_map", peers::PrefetchingFlatHashMap(shape));
      },
      [](const Line& line, const Series& ours, const Series& theirs) {
        line.Report("Ratio", Ratios(ours, theirs), AtLeast(1.5, 2));
      });
}

void GatherBenchmark() {
  // Undoes KeyOfRow. Each of Newton's steps doubles the bits that are right.
  uint64_t inverse = 1;
  while (KeyOfRow(inverse) != 1) inverse *= 2 - KeyOfRow(inverse);
  Compare(
      {0},
      [&](const peers::Shape& shape, NamedPeers& all) {
        all.emplace_back("Plain array", peers::PlainArray(shape, inverse));
      },
      [](const Line& line, const Series& ours, const Series& limit) {
        line.Report("Percent", Ratios(ours, limit, 100), AtLeast(45, 75));
      });
}

void ThreadsBenchmark() {
  for (const uint32_t dim : {16, 64}) {
    const auto store = Must(LargeScaleKV::Open({}));
    const SparseVariable emb = Fill(*store, dim);
    const std::vector<Case> first = Cases(dim, {0, kZipf}, /*seed=*/1);
    const std::vector<Case> second = Cases(dim, {0, kZipf}, /*seed=*/2);
    for (size_t i = 0; i < first.size(); ++i) {
      const Line line = first[i].line();
      const auto rates =
          line.Alternate({{"Two threads", Pinned({first[i].RoundOf(emb), second[i].RoundOf(emb)})},
                          {"One thread", Pinned({first[i].RoundOf(emb)})}});
      line.Report("Ratio", Ratios(rates[0], rates[1]), AtLeast(1.5, 1.9));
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
  for (int round = 0; round < 3; ++round) {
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
  line.Report("Slowest after the first", slowest, AtMost(250, 20));
}

}  // namespace sparsekv
