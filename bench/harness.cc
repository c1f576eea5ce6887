#include "bench/harness.h"

#include <sys/mman.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <ctime>
#include <thread>

namespace sparsekv {

Batches::Batches(size_t rows, double skew, uint64_t seed)
    : keys_(std::make_shared<std::vector<Key>>(2048 * kBatchKeys)) {
  Traffic traffic(rows, skew, seed);
  for (Key& key : *keys_) key = traffic.NextKey();
}

KeySpan Batches::Next() {
  return KeySpan(*keys_).subspan(std::exchange(next_, (next_ + kBatchKeys) % keys_->size()),
                                 kBatchKeys);
}

void ForEachBatchOfRows(size_t rows, const std::function<void(KeySpan)>& visit) {
  std::vector<Key> keys;
  for (size_t row = 0; row < rows; keys.clear()) {
    while (keys.size() < kBatchKeys && row < rows) keys.push_back(KeyOfRow(row++));
    visit(keys);
  }
}

SparseVariable Create(Store& store, uint32_t dim) {
  return Must(store.CreateSparse("emb", {.dim = dim, .optimizer = RowwiseAdagrad{}}));
}

SparseVariable Fill(Store& store, uint32_t dim, size_t rows) {
  SparseVariable emb = Create(store, dim);
  const Floats gradients = BatchGradients(dim);
  ForEachBatchOfRows(rows, [&](KeySpan keys) {
    Must(emb.Push(keys, std::span(gradients).first(keys.size() * dim)));
  });
  return emb;
}

void PullAndPush(StepPlan& plan, KeySpan keys, Floats& rows, const Floats& gradients) {
  Must(plan.Pull(std::array{StepPlan::Lookup{"emb", keys, rows}}));
  Must(plan.Push(std::array{StepPlan::Gradient{gradients}}));
}

ZipfTrainer::ZipfTrainer(uint32_t dim, size_t rows)
    : gradients(BatchGradients(dim)), pulled(gradients.size()), traffic_(rows, kZipf, /*seed=*/1) {}

KeySpan ZipfTrainer::Draw() {
  for (size_t i = 0; i < kBatchKeys; ++i)
    keys_[i] = KeyOfRow(traffic_.RowOfRank(ranks_[i] = traffic_.NextRank()));
  return keys_;
}

void ZipfTrainer::Step(const SparseVariable& emb) {
  Must(emb.Pull(Draw(), pulled));
  Must(emb.Push(keys_, gradients));
}

std::span<const uint64_t> ZipfTrainer::DistinctRanks() {
  std::ranges::sort(ranks_);
  return {ranks_.begin(), std::unique(ranks_.begin(), ranks_.end())};
}

double WaitUntilIdle() {
  constexpr std::chrono::duration<double> kLook{0.2};
  for (int looks = 0; looks < 3000; ++looks) {
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(kLook);
    if (std::clock() - before < CLOCKS_PER_SEC / 200) return looks * kLook.count();
  }
  throw std::runtime_error("the background work does not end");
}

void Require(bool ok, const std::string& what) {
  if (!ok) throw std::runtime_error(what);
}

double SecondsOf(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void TouchFreeMemory(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Require(memory != MAP_FAILED, "there is too little memory");
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::memset(memory, 1, bytes);
  munmap(memory, bytes);
}

Trial Timed(Work step, double units_per_step, double seconds) {
  return [step = std::move(step), units_per_step, seconds] {
    size_t steps = 0;
    double spent = 0;
    for (; steps == 0 || spent < seconds; ++steps) spent += SecondsOf(step);
    return static_cast<double>(steps) * units_per_step / spent;
  };
}

Trial After(Work prepare, Trial trial) {
  return [prepare = std::move(prepare), trial = std::move(trial)] {
    prepare();
    return trial();
  };
}

double Median(Series series) {
  std::ranges::sort(series);
  return series[series.size() / 2];
}

Series Ratios(const Series& above, const Series& below, double scale) {
  Series ratios(above.size());
  for (size_t i = 0; i < ratios.size(); ++i) ratios[i] = scale * above[i] / below[i];
  return ratios;
}

void Line::Report(const std::string& column, const Series& values,
                  std::optional<Target> target) const {
  nlohmann::json cell{{"table", table}, {"line", name}, {"column", column}, {"values", values}};
  if (target)
    cell[target->bound == Target::Bound::kAtLeast ? "at_least" : "at_most"] = target->limit;
  if (target && target->aim) cell["aim"] = *target->aim;
  fmt::print("{}\n", cell.dump());
  std::fflush(stdout);
}

std::vector<Series> Line::Alternate(const std::vector<Side>& sides, int trials) const {
  std::vector<Series> rates(sides.size());
  for (int trial = 0; trial < trials; ++trial) {
    for (size_t i = 0; i < sides.size(); ++i) rates[i].push_back(sides[i].trial());
  }
  for (size_t i = 0; i < sides.size(); ++i) Report(sides[i].name, rates[i]);
  return rates;
}

}  // namespace sparsekv
