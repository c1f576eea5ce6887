// What the benchmarks share. docs/performance.md gives each one's method and latest figures.
#pragma once

#include <functional>

#include "sparsekv/sparsekv.h"
#include "tests/support/process.h"
#include "tools/bench/traffic.h"

namespace sparsekv {

inline constexpr size_t kRows = 10'000'000;
inline constexpr size_t kBatchKeys = 4096;
inline constexpr double kBatchMillions = kBatchKeys / 1e6;
inline constexpr double kZipf = 0.99;

using Floats = std::vector<float>;
using KeySpan = std::span<const Key>;
using Work = std::function<void()>;

// An endless cycle of batches of keys, long enough that their rows cannot stay in the CPU's cache.
// Copies share the keys, but each has its own position in the cycle.
class Batches {
 public:
  explicit Batches(size_t rows, double skew = 0, uint64_t seed = 1);
  KeySpan Next();

 private:
  std::shared_ptr<std::vector<Key>> keys_;
  size_t next_ = 0;
};

inline Floats BatchGradients(uint32_t dim) { return RandomGradients(kBatchKeys * dim); }
void ForEachBatchOfRows(size_t rows, const std::function<void(KeySpan)>& visit);
// Creates the variable "emb", with row-wise Adagrad.
SparseVariable Create(Store& store, uint32_t dim);
// Creates "emb", and gives it `rows` rows by pushing once to each.
SparseVariable Fill(Store& store, uint32_t dim, size_t rows = kRows);

// A server process, and a client of it.
struct Served {
  explicit Served(const Arguments& flags, bool shared_memory = true)
      : server(flags),
        client(Must(Client::Connect(server.address(), {.timeout = std::chrono::minutes(5),
                                                       .shared_memory = shared_memory}))) {}

  ServerProcess server;
  std::unique_ptr<Client> client;
};

// One step on "emb", through a plan.
void PullAndPush(StepPlan& plan, KeySpan keys, Floats& rows, const Floats& gradients);

// Trains "emb" on newly drawn Zipf keys. A repeating cycle of batches would flatter a cache.
class ZipfTrainer {
 public:
  ZipfTrainer(uint32_t dim, size_t rows);

  KeySpan Draw();
  // Draws a batch, and pulls and pushes it.
  void Step(const SparseVariable& emb);
  // The popularity ranks of the last batch's distinct keys, most popular first.
  std::span<const uint64_t> DistinctRanks();

  const Floats gradients;
  Floats pulled;

 private:
  Traffic traffic_;
  std::vector<uint64_t> ranks_ = std::vector<uint64_t>(kBatchKeys);
  std::vector<Key> keys_ = std::vector<Key>(kBatchKeys);
};

// A tenth of the size of the rows' weights and optimizer state.
inline size_t TenthOf(size_t rows, uint32_t dim) { return rows * (dim + 1) * sizeof(float) / 10; }
// Waits until this process uses almost no CPU, which means that its compactions have ended. Returns
// the seconds for which it was still busy.
double WaitUntilIdle();

void Require(bool ok, const std::string& what);
double SecondsOf(const Work& work);
// Touches `bytes` of memory and frees it. A virtual machine may give free pages back to its host,
// and faulting them in again costs several times the work that we measure. Call this first, so that
// the free pages are backed.
void TouchFreeMemory(size_t bytes);

// One timed run of a benchmark. Returns a rate, in units per second.
using Trial = std::function<double()>;
// A trial that repeats `step` until `seconds` have passed, and at least once.
Trial Timed(Work step, double units_per_step = kBatchMillions, double seconds = 1);
// A trial that calls `prepare`, which is not timed, and then runs `trial`.
Trial After(Work prepare, Trial trial);

// One figure from each trial.
using Series = std::vector<double>;
double Median(Series series);
Series Ratios(const Series& above, const Series& below, double scale = 1);

// The median must meet `limit`, or the benchmark fails. `aim` is only reported.
struct Target {
  enum class Bound : uint8_t { kAtLeast, kAtMost };
  Bound bound;
  double limit;
  std::optional<double> aim;
};
inline Target AtLeast(double limit, std::optional<double> aim = std::nullopt) {
  return {Target::Bound::kAtLeast, limit, aim};
}
inline Target AtMost(double limit, std::optional<double> aim = std::nullopt) {
  return {Target::Bound::kAtMost, limit, aim};
}

// One line of a table in the docs. Its cells go to standard output, for bench/report.py.
struct Line {
  // One of the systems or settings being compared. It becomes a column.
  struct Side {
    std::string name;
    Trial trial;
  };

  void Report(const std::string& column, const Series& values,
              std::optional<Target> target = std::nullopt) const;
  // Runs `trials` trials of each side, taking turns so that all see the same noise. Reports and
  // returns each side's rates.
  std::vector<Series> Alternate(const std::vector<Side>& sides, int trials = 5) const;

  std::string table;
  std::string name;
};

void MapsBenchmark();
void PrefetchBenchmark();
void GatherBenchmark();
void ThreadsBenchmark();
void FootprintBenchmark();
void GrowthBenchmark();
void GrpcBenchmark();
void LocalBenchmark();
// The server of LocalBenchmark's peer. It prints its port, and runs until it is killed.
void ServeEmptyCalls();
void DiskBenchmark();
void DiskCostsBenchmark();
void RecoveryBenchmark();
void LogBenchmark();
void SpillBenchmark();
void SaveBenchmark();

}  // namespace sparsekv
