#include <nlohmann/json.hpp>

#include <algorithm>
#include <future>

#include "base/interrupt.h"
#include "base/sizes.h"
#include "tools/commands.h"
#include "tools/progress_bar.h"
#include "tools/traffic.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// A fair sample of the calls' times, in fixed memory.
class Latencies {
 public:
  void Add(double seconds) {
    const std::lock_guard lock(mutex_);
    const uint64_t place = calls_++ < kKept ? sample_.size() : random_() % calls_;
    if (sample_.size() < kKept) sample_.emplace_back();
    if (place < kKept) sample_[place] = seconds;
  }

  // These two are for after the last Add, of which there must be one.
  uint64_t calls() const { return calls_; }
  double MillisecondsAt(double share) {
    const auto at =
        sample_.begin() + static_cast<ptrdiff_t>(share * static_cast<double>(sample_.size()));
    std::nth_element(sample_.begin(), at, sample_.end());
    return 1000 * *at;
  }

 private:
  static constexpr size_t kKept = size_t{1} << 20;

  std::mutex mutex_;  // Guards the rest.
  uint64_t calls_ = 0;
  std::vector<double> sample_;
  std::mt19937_64 random_;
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

  // Returns the calls a second, leaving out the time that drawing the keys took.
  StatusOr<double> CallRepeatedly(bool push, uint64_t seed, Latencies& latencies) {
    Traffic traffic(arguments_.rows, arguments_.skew, seed);
    std::vector<Key> keys(arguments_.batch);
    std::vector<float> rows(gradients_.size());
    const auto end = Clock::now() + Seconds(arguments_.seconds);
    double calls = 0;
    double busy_seconds = 0;
    do {
      for (Key& key : keys) key = traffic.NextKey();
      const Clock::time_point start = Clock::now();
      Status status = push ? variable_.Push(keys, gradients_) : variable_.Pull(keys, rows);
      const double seconds = Seconds(Clock::now() - start).count();
      status.Update(CheckInterrupt());
      if (!status.ok()) {
        failed_ = true;
        return status;
      }
      latencies.Add(seconds);
      busy_seconds += seconds;
      ++calls;
    } while (!failed_ && Clock::now() < end);
    return calls / busy_seconds;
  }

  StatusOr<Json> Measure(bool push) {
    Latencies latencies;
    std::vector<std::future<StatusOr<double>>> threads;
    // The first is this one, which hears of Ctrl-C.
    for (uint64_t i = 0; i < arguments_.threads; ++i) {
      threads.push_back(std::async(i == 0 ? std::launch::deferred : std::launch::async, [&, i] {
        return CallRepeatedly(push, 2 * i + (push ? 1 : 0), latencies);
      }));
    }
    double rate = 0;
    for (auto& thread : threads) {
      ASSIGN_OR_RETURN(const double own, thread.get());
      rate += own;
    }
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
  // The variable is new, so a save's would only take up the memory.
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
