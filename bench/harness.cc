#include "bench/harness.h"

#include <benchmark/benchmark.h>

#include <algorithm>

namespace sparsekv {
namespace {

bool all_targets_met = true;

class StepsPerSecond : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    rate = static_cast<double>(runs[0].iterations) / runs[0].real_accumulated_time;
  }
  double rate = 0;
};

double TimeRound(const Side& side, double seconds) {
  side.prepare();
  auto* round = benchmark::RegisterBenchmark("round", [&](benchmark::State& state) {
    while (state.KeepRunning()) side.step();
  });
  (seconds == 0 ? round->Iterations(1) : round->MinTime(seconds))->UseRealTime();
  StepsPerSecond reporter;
  benchmark::RunSpecifiedBenchmarks(&reporter, "round");
  benchmark::ClearRegisteredBenchmarks();
  return reporter.rate;
}

void Judge(const std::string& what, double value, bool met, std::string_view relation,
           double target) {
  fmt::print("  {:<62} {:8.2f}  ({} {}) {}\n", what, value, relation, target,
             met ? "ok" : "MISSED");
  std::fflush(stdout);
  all_targets_met &= met;
}

}  // namespace

Batches::Batches(size_t rows) : keys_(2048 * kBatchKeys) {
  std::mt19937_64 random(1);
  for (Key& key : keys_) key = KeyOfRow(random() % rows);
}

KeySpan Batches::Next() {
  return KeySpan(keys_).subspan(std::exchange(next_, (next_ + kBatchKeys) % keys_.size()),
                                kBatchKeys);
}

Floats Gradients(uint32_t dim) {
  std::mt19937_64 random(2);
  Floats gradients(kBatchKeys * dim);
  for (float& value : gradients) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return gradients;
}

void ForEachBatchOfRows(size_t rows, const std::function<void(KeySpan)>& visit) {
  std::vector<Key> keys;
  for (size_t row = 0; row < rows; keys.clear()) {
    while (keys.size() < kBatchKeys && row < rows) keys.push_back(KeyOfRow(row++));
    visit(keys);
  }
}

SparseVariable Fill(Store& store, uint32_t dim, size_t rows) {
  SparseVariable emb = Must(store.CreateSparse("emb", BenchSpec(dim)));
  const Floats gradients = Gradients(dim);
  ForEachBatchOfRows(rows, [&](KeySpan keys) {
    Must(emb.Push(keys, std::span(gradients).first(keys.size() * dim)));
  });
  return emb;
}

std::vector<double> Alternate(const std::string& title, const std::vector<Side>& sides,
                              double units_per_step, std::string_view unit, int rounds,
                              double seconds) {
  std::vector<std::vector<double>> rates(sides.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < sides.size(); ++i)
      rates[i].push_back(TimeRound(sides[i], seconds) * units_per_step);
  }
  fmt::print("{}\n", title);
  std::vector<double> medians;
  for (size_t i = 0; i < sides.size(); ++i) {
    std::ranges::sort(rates[i]);
    medians.push_back(rates[i][rounds / 2]);
    fmt::print("  {:<62} {:8.2f}  {}/s ({:.2f} to {:.2f})\n", sides[i].name, medians[i], unit,
               rates[i].front(), rates[i].back());
  }
  return medians;
}

void AtLeast(const std::string& what, double value, double floor) {
  Judge(what, value, value >= floor, "at least", floor);
}
void AtMost(const std::string& what, double value, double ceiling) {
  Judge(what, value, value <= ceiling, "at most", ceiling);
}
bool AllTargetsMet() { return all_targets_met; }

void Require(bool ok, const char* what) {
  if (!ok) throw std::runtime_error(what);
}

double SecondsOf(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace sparsekv
