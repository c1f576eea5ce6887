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

// Too many batches for their rows to stay in the CPU's cache. Copies share the keys, and each goes
// through them at its own pace.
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
// "emb", under row-wise Adagrad.
SparseVariable Create(Store& store, uint32_t dim);
// Also pushes once to each row.
SparseVariable Fill(Store& store, uint32_t dim, size_t rows = kRows);

void Require(bool ok, const std::string& what);
double SecondsOf(const Work& work);
// A virtual machine may give free pages back to its host, and then touching them costs several
// times the work that we measure. This leaves `bytes` of pages that it still has.
void TouchFreeMemory(size_t bytes);

// Returns units a second.
using Round = std::function<double()>;
// A round that repeats `step` until `seconds` have passed, and at least once.
Round Timed(Work step, double units_per_step = kBatchMillions, double seconds = 1);
// `prepare` is not timed.
Round After(Work prepare, Round round);

// A figure from each round.
using Series = std::vector<double>;
double Median(Series series);
Series Ratios(const Series& above, const Series& below, double scale = 1);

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
  struct Side {
    std::string name;
    Round round;
  };

  void Report(const std::string& column, const Series& values,
              std::optional<Target> target = std::nullopt) const;
  // Runs the sides' rounds in turn, and reports each side's.
  std::vector<Series> Alternate(const std::vector<Side>& sides, int rounds = 5) const;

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
void DiskBenchmark();
void LogBenchmark();
void SpillBenchmark();
void SaveBenchmark();

}  // namespace sparsekv
