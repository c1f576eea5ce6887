#include "tools/bench/bench.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <future>

#include "base/hash.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/mutex.h"
#include "base/sizes.h"
#include "engine/request/requests.h"
#include "tools/bench/traffic.h"
#include "tools/common/progress_bar.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr uint64_t kMaxDrawnKeys = uint64_t{1} << 24;

// A uniform sample of the calls' durations, in fixed memory (reservoir sampling).
class Latencies {
 public:
  void Add(double seconds) {
    const MutexLock lock(mutex_);
    const uint64_t place = calls_++ < kKept ? sample_.size() : random_() % calls_;
    if (sample_.size() < kKept) sample_.emplace_back();
    if (place < kKept) sample_[place] = seconds;
  }

  uint64_t calls() {
    const MutexLock lock(mutex_);
    return calls_;
  }
  // The quantile at `share`, which is in [0, 1). Add must have been called.
  double MillisecondsAt(double share) {
    const MutexLock lock(mutex_);
    const auto at =
        sample_.begin() + static_cast<ptrdiff_t>(share * static_cast<double>(sample_.size()));
    std::nth_element(sample_.begin(), at, sample_.end());
    return 1000 * *at;
  }

 private:
  static constexpr size_t kKept = size_t{1} << 20;

  Mutex mutex_;
  uint64_t calls_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<double> sample_ ABSL_GUARDED_BY(mutex_);
  std::mt19937_64 random_ ABSL_GUARDED_BY(mutex_);
};

class LoadTest {
 public:
  LoadTest(const BenchArguments& arguments, SparseVariable variable)
      : arguments_(arguments),
        variable_(std::move(variable)),
        gradients_(RandomGradients(arguments.batch * arguments.dim)) {}

  StatusOr<Json> Run() {
    RETURN_IF_ERROR(Fill());
    Json report{{"rows", arguments_.rows},
                {"dim", arguments_.dim},
                {"batch", arguments_.batch},
                {"threads", arguments_.threads},
                {"zipf", arguments_.skew}};
    ASSIGN_OR_RETURN(report["pull"], Measure(/*push=*/false));
    ASSIGN_OR_RETURN(report["push"], Measure(/*push=*/true));
    return report;
  }

 private:
  Status Fill() {
    ProgressBar bar("filling", "rows", arguments_.rows);
    std::vector<Key> keys;
    for (uint64_t row = 0; row < arguments_.rows; keys.clear()) {
      while (keys.size() < arguments_.batch && row < arguments_.rows)
        keys.push_back(KeyOfRow(row++));
      RETURN_IF_ERROR(CheckInterrupt());
      RETURN_IF_ERROR(
          variable_.Push(keys, std::span(gradients_).first(keys.size() * arguments_.dim)));
      bar.Update(row, row);
    }
    return OkStatus();
  }

  // Drawing a random key can take longer than pulling it, so each thread's batches are drawn before
  // the clock starts. Pulls and pushes use different seeds.
  std::vector<Key> DrawBatches(uint64_t seed) const {
    Traffic traffic(arguments_.rows, arguments_.skew, seed);
    const uint64_t wanted = std::min(4 * arguments_.rows, kMaxDrawnKeys / arguments_.threads);
    std::vector<Key> keys(std::max<size_t>(wanted / arguments_.batch, 1) * arguments_.batch);
    for (Key& key : keys) key = traffic.NextKey();
    return keys;
  }

  Status CallUntil(Clock::time_point end, bool push, std::span<const Key> batches,
                   Latencies& latencies) {
    std::vector<float> rows(gradients_.size());
    size_t first = 0;
    do {
      const std::span<const Key> keys = batches.subspan(first, arguments_.batch);
      first = (first + keys.size()) % batches.size();
      const Clock::time_point start = Clock::now();
      Status status = push ? variable_.Push(keys, gradients_) : variable_.Pull(keys, rows);
      latencies.Add(Seconds(Clock::now() - start).count());
      status.Update(CheckInterrupt());
      if (!status.ok()) {
        failed_ = true;
        return status;
      }
    } while (!failed_ && Clock::now() < end);
    return OkStatus();
  }

  StatusOr<Json> Measure(bool push) {
    Latencies latencies;
    std::vector<std::vector<Key>> batches;
    for (uint64_t i = 0; i < arguments_.threads; ++i) {
      RETURN_IF_ERROR(CheckInterrupt());
      batches.push_back(DrawBatches(2 * i + (push ? 1 : 0)));
    }
    const Clock::time_point start = Clock::now();
    const auto end =
        start + std::chrono::duration_cast<Clock::duration>(Seconds(arguments_.seconds));
    std::vector<std::future<Status>> threads;
    threads.reserve(arguments_.threads);
    // Worker 0 runs on the calling thread, the only one where CheckInterrupt sees Ctrl-C.
    for (uint64_t i = 0; i < arguments_.threads; ++i) {
      threads.push_back(std::async(i == 0 ? std::launch::deferred : std::launch::async,
                                   [&, i] { return CallUntil(end, push, batches[i], latencies); }));
    }
    for (auto& thread : threads) RETURN_IF_ERROR(thread.get());
    const double rate =
        static_cast<double>(latencies.calls()) / Seconds(Clock::now() - start).count();
    return Json{{"calls", latencies.calls()},
                {"calls_per_second", rate},
                {"keys_per_second", rate * static_cast<double>(arguments_.batch)},
                {"p50_ms", latencies.MillisecondsAt(0.5)},
                {"p99_ms", latencies.MillisecondsAt(0.99)}};
  }

  const BenchArguments& arguments_;
  const SparseVariable variable_;
  const std::vector<float> gradients_;
  std::atomic<bool> failed_ = false;
};

void PrintTable(const Json& report) {
  fmt::print("{:6}{:>14}{:>12}{:>10}{:>10}\n", "", "keys/s", "calls/s", "p50 ms", "p99 ms");
  for (const char* work : {"pull", "push"}) {
    const Json& figures = report[work];
    fmt::print("{:6}{:>14}{:>12}{:10.3f}{:10.3f}\n", work,
               FormatCount(figures["keys_per_second"].get<uint64_t>()),
               FormatCount(figures["calls_per_second"].get<uint64_t>()),
               figures["p50_ms"].get<double>(), figures["p99_ms"].get<double>());
  }
}

}  // namespace

Status Bench(const BenchArguments& arguments) {
  RETURN_IF_ERROR(
      RequestSize().Add(arguments.batch * arguments.threads, arguments.dim * sizeof(float)));
  // The benchmark uses only a new variable, so loading a save would just waste memory.
  if (arguments.store.IsSave())
    return InvalidArgument("{} is a save; give servers or a data directory",
                           arguments.store.location);
  ASSIGN_OR_RETURN(const VariableSpec spec,
                   arguments.table.ApplyTo({.dim = arguments.dim, .optimizer = RowwiseAdagrad{}}));
  ASSIGN_OR_RETURN(const auto store, OpenStore(arguments.store, IfMissing::kCreate));
  const std::string name = "bench-" + Hex(RandomId());
  const auto report = [&]() -> StatusOr<Json> {
    ASSIGN_OR_RETURN(SparseVariable variable, store->CreateSparse(name, spec));
    return LoadTest(arguments, std::move(variable)).Run();
  }();

  if (const Status dropped = store->Drop(name); !dropped.ok() && !absl::IsNotFound(dropped))
    fmt::print(stderr, "the variable {} may be left in the store: {}\n", name, MessageOf(dropped));
  RETURN_IF_ERROR(report.status());
  if (arguments.json) {
    fmt::print("{}\n", report->dump());
  } else {
    PrintTable(*report);
  }
  return store->Close();
}

}  // namespace sparsekv
