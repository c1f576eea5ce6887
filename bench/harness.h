// What the benchmarks share. docs/performance.md gives each one's method and latest figures.
#pragma once

#include <functional>
#include <random>

#include "sparsekv/sparsekv.h"
#include "tests/support/process.h"

namespace sparsekv {

inline constexpr size_t kRows = 10'000'000;
inline constexpr size_t kBatchKeys = 4096;

using Floats = std::vector<float>;
using KeySpan = std::span<const Key>;

inline VariableSpec BenchSpec(uint32_t dim) { return {.dim = dim, .optimizer = RowwiseAdagrad{}}; }

// Row numbers spread over all 64 bits, as hashed ids are.
inline Key KeyOfRow(uint64_t row) { return row * 0x9e3779b97f4a7c15; }

// Uniform batches, too many for their rows to stay in the CPU's cache.
class Batches {
 public:
  explicit Batches(size_t rows);
  KeySpan Next();

 private:
  std::vector<Key> keys_;
  size_t next_ = 0;
};

Floats Gradients(uint32_t dim);
void ForEachBatchOfRows(size_t rows, const std::function<void(KeySpan)>& visit);
// Creates "emb", and pushes once to each row.
SparseVariable Fill(Store& store, uint32_t dim, size_t rows = kRows);

struct Side {
  std::string name;
  std::function<void()> step;
  // Runs before each round, and is not timed.
  std::function<void()> prepare = [] {};
};

// Times the sides in turn under Google Benchmark, prints each one's median and range, and returns
// the medians in units a second. With `seconds` of 0, a round is one step.
std::vector<double> Alternate(const std::string& title, const std::vector<Side>& sides,
                              double units_per_step, std::string_view unit, int rounds = 5,
                              double seconds = 1);

// Each prints a figure beside its target, and remembers a miss.
void AtLeast(const std::string& what, double value, double floor);
void AtMost(const std::string& what, double value, double ceiling);
bool AllTargetsMet();
void Require(bool ok, const char* what);

double SecondsOf(const std::function<void()>& work);

void MemoryBenchmark();
void FootprintBenchmark();
void GrpcBenchmark();
void LogBenchmark();
void SpillBenchmark();
void SaveBenchmark();

}  // namespace sparsekv
