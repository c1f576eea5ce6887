#include <nlohmann/json.hpp>

#include <algorithm>
#include <random>

#include "base/sizes.h"
#include "tools/commands.h"
#include "tools/metrics.h"
#include "tools/model.h"
#include "tools/progress_bar.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;

constexpr uint64_t kHoldOutEvery = 10;
constexpr size_t kMaxShuffledFeatures = size_t{1} << 26;

// Hands examples on in random order, holding a bounded number back.
class ShuffleBuffer {
 public:
  using Sink = absl::FunctionRef<Status(Example&)>;

  ShuffleBuffer(size_t capacity, uint64_t seed) : capacity_(capacity), random_(seed) {}

  Status Add(Example& example, Sink sink) {
    if (held_.size() < capacity_ && features_ < kMaxShuffledFeatures) {
      features_ += held_.emplace_back(example).features.size();
      return OkStatus();
    }
    if (!held_.empty()) std::swap(example, held_[random_() % held_.size()]);
    return sink(example);
  }

  Status Drain(Sink sink) {
    std::ranges::shuffle(held_, random_);
    for (Example& example : held_) RETURN_IF_ERROR(sink(example));
    return OkStatus();
  }

 private:
  size_t capacity_;
  std::mt19937_64 random_;
  std::vector<Example> held_;
  size_t features_ = 0;
};

// Collects examples, and calls `use` on each full batch and on the last.
class Batcher {
 public:
  Batcher(size_t size, std::function<Status(std::span<const Example>)> use)
      : batch_(size), use_(std::move(use)) {}

  Status Add(Example& example) {
    std::swap(batch_[filled_++], example);
    return filled_ == batch_.size() ? Flush() : OkStatus();
  }
  Status Flush() {
    return filled_ == 0 ? OkStatus() : use_(std::span(batch_).first(std::exchange(filled_, 0)));
  }

 private:
  std::vector<Example> batch_;
  size_t filled_ = 0;
  std::function<Status(std::span<const Example>)> use_;
};

struct Census {
  uint64_t examples = 0;
  uint64_t bytes = 0;
};

// Reads everything once, so that a bad line is reported before the store has changed.
StatusOr<Census> CheckData(const DataOptions& data) {
  Census census;
  for (const std::string& path : data.files) {
    std::error_code error;
    census.bytes += std::filesystem::file_size(path, error);
    if (error == std::errc::not_supported)
      return InvalidArgument("{} is not a regular file; training reads it several times", path);
    if (error) return IoError("cannot read {}: {}", path, error.message());
  }
  ProgressBar bar("checking", "examples", census.bytes);
  RETURN_IF_ERROR(ForEachExample(data, [&](Example&, uint64_t bytes_read) {
    bar.Update(bytes_read, ++census.examples);
    return OkStatus();
  }));
  if (census.examples == 0) return InvalidArgument("{} has no examples", data.files[0]);
  return census;
}

class Trainer {
 public:
  Trainer(const TrainArguments& arguments, Census census, FactorizationMachine model)
      : arguments_(arguments), census_(census), model_(std::move(model)) {}

  Status RunEpoch(uint32_t epoch) {
    const std::string label = fmt::format("epoch {}/{}", epoch, arguments_.epochs);
    const Clock::time_point start = Clock::now();
    double loss = 0;
    uint64_t examples = 0;
    std::optional<ProgressBar> bar(std::in_place, label, "examples",
                                   census_.examples - census_.examples / kHoldOutEvery);
    Batcher batcher(arguments_.batch, [&](std::span<const Example> batch) -> Status {
      ASSIGN_OR_RETURN(const std::span<const float> logits, model_.Predict(batch));
      for (size_t i = 0; i < batch.size(); ++i) loss += LogLoss(logits[i], batch[i].positive);
      examples += batch.size();
      bar->Update(examples, examples);
      return model_.Update(batch);
    });
    const auto train = [&](Example& example) { return batcher.Add(example); };
    ShuffleBuffer shuffle(arguments_.shuffle, HashBytes(BytesOf(epoch), arguments_.seed));
    RETURN_IF_ERROR(
        ForEach(/*held_out=*/false, [&](Example& example) { return shuffle.Add(example, train); }));
    RETURN_IF_ERROR(shuffle.Drain(train));
    RETURN_IF_ERROR(batcher.Flush());
    bar.reset();

    const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
    fmt::print(stderr, "{}: training logloss {:.4f}, {:.1f} s\n", label,
               loss / static_cast<double>(examples), seconds);
    trained_ += examples;
    seconds_ += seconds;
    return OkStatus();
  }

  StatusOr<Metrics> Evaluate() {
    Metrics metrics;
    ProgressBar bar("evaluating", "examples", census_.examples / kHoldOutEvery);
    Batcher batcher(arguments_.batch, [&](std::span<const Example> batch) -> Status {
      ASSIGN_OR_RETURN(const std::span<const float> logits, model_.Predict(batch));
      for (size_t i = 0; i < batch.size(); ++i) metrics.Add(logits[i], batch[i].positive);
      bar.Update(metrics.examples(), metrics.examples());
      return OkStatus();
    });
    RETURN_IF_ERROR(
        ForEach(/*held_out=*/true, [&](Example& example) { return batcher.Add(example); }));
    RETURN_IF_ERROR(batcher.Flush());
    return metrics;
  }

  void Report(const Metrics& metrics, const VariableStats& table) const {
    const auto rate =
        static_cast<uint64_t>(trained_ == 0 ? 0 : static_cast<double>(trained_) / seconds_);
    const std::optional<double> auc = metrics.auc();
    const std::optional<double> logloss = metrics.logloss();
    if (!auc)
      fmt::print(stderr, "there is no AUC, since the held-out examples do not have both labels\n");
    if (arguments_.json) {
      const auto or_null = [](std::optional<double> value) {
        return value ? Json(*value) : Json();
      };
      fmt::print("{}\n", Json{{"auc", or_null(auc)},
                              {"logloss", or_null(logloss)},
                              {"examples", census_.examples},
                              {"held_out", metrics.examples()},
                              {"epochs", arguments_.epochs},
                              {"seconds", seconds_},
                              {"examples_per_second", rate},
                              {"rows", table.rows},
                              {"rows_in_memory", table.rows_in_memory},
                              {"rows_on_disk", table.rows - table.rows_in_memory}}
                             .dump());
      return;
    }
    fmt::print("examples    {}, of which {} held out\n", FormatCount(census_.examples),
               FormatCount(metrics.examples()));
    if (auc) fmt::print("AUC         {:.6f}\n", *auc);
    if (logloss) fmt::print("logloss     {:.6f}\n", *logloss);
    if (trained_ != 0) fmt::print("throughput  {} examples/s\n", FormatCount(rate));
    fmt::print("rows        {}: {} in memory, {} on disk\n", FormatCount(table.rows),
               FormatCount(table.rows_in_memory), FormatCount(table.rows - table.rows_in_memory));
  }

 private:
  Status ForEach(bool held_out, absl::FunctionRef<Status(Example&)> visit) const {
    uint64_t number = 0;
    return ForEachExample(arguments_.data, [&](Example& example, uint64_t) {
      return (++number % kHoldOutEvery == 0) == held_out ? visit(example) : OkStatus();
    });
  }

  const TrainArguments& arguments_;
  const Census census_;
  FactorizationMachine model_;
  uint64_t trained_ = 0;
  double seconds_ = 0;
};

}  // namespace

Status Train(const TrainArguments& arguments) {
  ASSIGN_OR_RETURN(const Census census, CheckData(arguments.data));
  ASSIGN_OR_RETURN(const std::unique_ptr<Store> store,
                   OpenStore(arguments.store, IfMissing::kCreate));
  if (!arguments.load.empty()) RETURN_IF_ERROR(LoadWithProgress(*store, arguments.load));
  ASSIGN_OR_RETURN(FactorizationMachine model,
                   FactorizationMachine::Open(*store, arguments.factorize ? arguments.dim : 0,
                                              arguments.lr, arguments.seed));
  Trainer trainer(arguments, census, std::move(model));
  for (uint32_t epoch = 1; epoch <= arguments.epochs; ++epoch)
    RETURN_IF_ERROR(trainer.RunEpoch(epoch));
  ASSIGN_OR_RETURN(const Metrics metrics, trainer.Evaluate());
  if (!arguments.save.empty())
    RETURN_IF_ERROR(SaveWithProgress(*store, arguments.save, /*incremental=*/false).status());
  ASSIGN_OR_RETURN(const StoreStats stats, store->Stats(FactorizationMachine::kFeatures));
  trainer.Report(metrics, stats.variables[0]);
  return store->Close();
}

}  // namespace sparsekv
