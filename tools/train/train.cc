#include "tools/train/train.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/hash.h"
#include "base/json.h"
#include "base/mutex.h"
#include "base/sizes.h"
#include "rpc/group/member.h"
#include "sparsekv/fleet.h"
#include "tools/train/batches.h"
#include "tools/train/classifier_scores.h"
#include "tools/train/factorization_machine.h"
#include "tools/train/pass_progress.h"
#include "tools/train/prediction_file.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;

constexpr uint64_t kHoldOutEvery = 10;

// The size of the training files.
struct Census {
  uint64_t examples = 0;
  uint64_t bytes = 0;

  // One of each ten examples is held out. Its place among them varies, since data often has a
  // period of its own, such as a positive and then four sampled negatives. `index` counts from 0.
  bool IsHeldOut(uint64_t index) const {
    const uint64_t block = index / kHoldOutEvery;
    return block < examples / kHoldOutEvery &&
           index % kHoldOutEvery == HashBytes(BytesOf(block)) % kHoldOutEvery;
  }
};

// Reads all files once, so that a bad line is reported before the store has changed.
StatusOr<Census> CheckData(const DataOptions& data, bool describe) {
  Census census;
  for (const std::string& path : data.files) {
    std::error_code error;
    census.bytes += std::filesystem::file_size(path, error);
    if (error == std::errc::not_supported)
      return InvalidArgument("{} is not a regular file; training reads it several times", path);
    if (error) return IoError("cannot read {}: {}", path, error.message());
  }
  PassProgress progress("checking", census.bytes);
  const auto count = [&](Example&, uint64_t bytes_read) {
    progress.Update(bytes_read, ++census.examples);
    return OkStatus();
  };
  std::string last;  // Of many files that are read alike, only the first is described.
  RETURN_IF_ERROR(ForEachExample(data, count, [&](const std::string& path, const std::string& how) {
    if (describe && std::exchange(last, how) != how)
      fmt::print(stderr, "reading {} as {}\n", path, how);
  }));
  if (census.examples == 0) return InvalidArgument("{} has no examples", data.files[0]);
  return census;
}

// One process's share of the training. With n trainers, each takes every n-th example.
class Trainer {
 public:
  // `group` has all the trainers. It is null if there is only one.
  Trainer(const TrainArguments& arguments, Census census, Role role, Store& store, Group* group)
      : arguments_(arguments),
        census_(census),
        role_(std::move(role)),
        store_(store),
        group_(group) {}

  Status Run() {
    // Open the file before training, so that a wrong path fails at once.
    std::optional<PredictionFile> predictions;
    if (const std::string& path = arguments_.dump_fields; !path.empty()) {
      ASSIGN_OR_RETURN(auto output,
                       Output::Open(role_.workers == 1 ? Path(path)
                                                       : Path(path).replace_filename(fmt::format(
                                                             "{}-{}", role_.index,
                                                             Path(path).filename().native()))));
      predictions.emplace(std::move(output), arguments_.dump_interval);
    }
    if (!arguments_.load.empty())
      RETURN_IF_ERROR(OnFirstTrainer([&] { return LoadWithProgress(store_, arguments_.load); }));
    RETURN_IF_ERROR(OnFirstTrainer([&] {
      return FactorizationMachine::Prepare(store_, arguments_.factorize ? arguments_.dim : 0,
                                           arguments_.table, arguments_.seed);
    }));
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(group_ != nullptr || arguments_.mode ? FitWithCommunicator() : Fit(nullptr));
    if (group_ != nullptr) RETURN_IF_ERROR(group_->Barrier(kLongestTimeout));
    if (arguments_.epochs != 0)
      seconds_ = std::chrono::duration<double>(Clock::now() - start).count();
    if (predictions) RETURN_IF_ERROR(DumpFields(*predictions));
    ASSIGN_OR_RETURN(const Metrics metrics, Evaluate());
    return OnFirstTrainer([&]() -> Status {
      if (!arguments_.save.empty())
        RETURN_IF_ERROR(SaveWithProgress(store_, arguments_.save).status());
      if (!arguments_.serving_export.empty()) {
        RETURN_IF_ERROR(SaveWithProgress(store_, arguments_.serving_export,
                                         {.weights_only = true, .min_score = arguments_.min_score})
                            .status());
      }
      ASSIGN_OR_RETURN(const StoreStats stats, store_.Stats(FactorizationMachine::kFeatures));
      Report(metrics, stats.variables[0]);
      return OkStatus();
    });
  }

 private:
  uint64_t training_examples() const { return census_.examples - census_.examples / kHoldOutEvery; }

  Status OnFirstTrainer(absl::FunctionRef<Status()> work) {
    return group_ != nullptr ? OnFirstRank(*group_, role_.index == 0, work) : work();
  }

  // Only the first trainer shrinks, since all trainers share the variable.
  Status ShrinkIfDue(Store& store) {
    const uint64_t every = arguments_.shrink_every;
    if (every == 0 || role_.index != 0 || ++steps_ % every != 0) return OkStatus();
    const MutexLock lock(shrink_mutex_);
    return store.Shrink(FactorizationMachine::kFeatures, {.min_norm = arguments_.min_norm})
        .status();
  }

  Status FitWithCommunicator() {
    ASSIGN_OR_RETURN(
        const auto communicator,
        Communicator::Open(store_, {.mode = arguments_.mode.value_or(Communicator::Mode::kSync),
                                    .threads = arguments_.threads,
                                    .geo_steps = arguments_.geo_steps}));
    RETURN_IF_ERROR(communicator->Start());
    const Status status = Fit(communicator.get());
    if (!status.ok()) communicator->Abort(MessageOf(status));
    return status.ok() ? communicator->Stop() : status;
  }

  Status Fit(Communicator* communicator) {
    Store& store = communicator != nullptr ? *communicator : store_;
    ASSIGN_OR_RETURN(const auto model,
                     FactorizationMachine::Open(store, arguments_.table, arguments_.rare));
    std::vector models(arguments_.threads, model);
    const auto train = [&](size_t worker, Batch batch) -> Status {
      ASSIGN_OR_RETURN(const std::span<const float> logits, models[worker].Predict(batch));
      double loss = 0;
      for (size_t i = 0; i < batch.size(); ++i) loss += LogLoss(logits[i], batch[i].positive);
      loss_ += loss;
      trained_ += batch.size();
      RETURN_IF_ERROR(models[worker].Update(batch));
      if (communicator != nullptr) RETURN_IF_ERROR(communicator->Step());
      return ShrinkIfDue(store);
    };
    BatchWorkers workers(arguments_.threads, train, [&](const Status& failure) {
      if (communicator == nullptr) return OkStatus();
      if (!failure.ok()) communicator->Abort(MessageOf(failure));
      return communicator->FinishThread();
    });
    Status status;
    for (uint32_t epoch = 1; status.ok() && epoch <= arguments_.epochs; ++epoch)
      status = FeedEpoch(epoch, workers);
    return workers.Finish(status);
  }

  // With threads, the last few batches of an epoch count toward the next one's loss.
  Status FeedEpoch(uint32_t epoch, BatchWorkers& workers) {
    const std::string label = fmt::format("epoch {}/{}", epoch, arguments_.epochs);
    const Clock::time_point start = Clock::now();
    std::optional<PassProgress> bar(std::in_place, label, training_examples() / role_.workers);
    Batcher batcher(arguments_.batch, [&](Batch batch) {
      bar->Update(trained_, trained_);
      return workers.Add(batch);
    });
    const auto train = [&](Example& example) { return batcher.Add(example); };
    ShuffleBuffer shuffle(arguments_.shuffle,
                          HashBytes(BytesOf(epoch), arguments_.seed + role_.index));
    RETURN_IF_ERROR(ForEachOwnExample(
        /*held_out=*/false, [&](Example& example) { return shuffle.Add(example, train); }));
    RETURN_IF_ERROR(shuffle.Drain(train));
    RETURN_IF_ERROR(batcher.Flush());
    bar.reset();
    const auto examples = static_cast<double>(std::max<uint64_t>(trained_.exchange(0), 1));
    fmt::print(stderr, "{}: training logloss {:.4f}, {:.1f} s\n", label,
               loss_.exchange(0) / examples,
               std::chrono::duration<double>(Clock::now() - start).count());
    return OkStatus();
  }

  Status DumpFields(PredictionFile& file) {
    ASSIGN_OR_RETURN(FactorizationMachine model,
                     FactorizationMachine::Open(store_, arguments_.table));
    std::vector<bool> held_out;  // For each example in the batch.
    Batcher batcher(arguments_.batch, [&](Batch batch) -> Status {
      ASSIGN_OR_RETURN(const std::span<const float> logits, model.Predict(batch));
      for (size_t i = 0; i < batch.size(); ++i)
        RETURN_IF_ERROR(file.Add(batch[i], logits[i], held_out[i]));
      held_out.clear();
      return OkStatus();
    });
    PassProgress bar("predicting", census_.examples);
    uint64_t number = 0;
    RETURN_IF_ERROR(ForEachExample(arguments_.data, [&](Example& example, uint64_t) {
      bar.Update(number, number);
      if (number++ % role_.workers != role_.index) return OkStatus();
      if (arguments_.data.id_column.empty()) example.id = std::to_string(number);
      if (!file.Samples(example)) return OkStatus();
      held_out.push_back(census_.IsHeldOut(number - 1));
      return batcher.Add(example);
    }));
    RETURN_IF_ERROR(batcher.Flush());
    return file.Finish();
  }

  // Scores the model on the held-out examples of all trainers.
  StatusOr<Metrics> Evaluate() {
    ASSIGN_OR_RETURN(FactorizationMachine model,
                     FactorizationMachine::Open(store_, arguments_.table));
    Metrics metrics;
    PassProgress bar("evaluating", census_.examples / kHoldOutEvery / role_.workers);
    Batcher batcher(arguments_.batch, [&](Batch batch) -> Status {
      ASSIGN_OR_RETURN(const std::span<const float> logits, model.Predict(batch));
      for (size_t i = 0; i < batch.size(); ++i) metrics.Add(logits[i], batch[i].positive);
      bar.Update(metrics.examples(), metrics.examples());
      return OkStatus();
    });
    RETURN_IF_ERROR(ForEachOwnExample(/*held_out=*/true,
                                      [&](Example& example) { return batcher.Add(example); }));
    RETURN_IF_ERROR(batcher.Flush());
    if (group_ == nullptr) return metrics;
    ASSIGN_OR_RETURN(const auto shares, group_->AllGather(metrics.Encode(), kLongestTimeout));
    metrics = {};
    for (const std::optional<std::string>& share : shares)
      RETURN_IF_ERROR(metrics.Merge(share.value_or("")));
    return metrics;
  }

  void Report(const Metrics& metrics, const VariableStats& table) const {
    const auto trained = static_cast<double>(training_examples() * arguments_.epochs);
    const auto rate = static_cast<uint64_t>(trained == 0 ? 0 : trained / seconds_);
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
                              {"trainers", role_.workers},
                              {"seconds", seconds_},
                              {"examples_per_second", rate},
                              {"rows", table.rows},
                              {"waiting_keys", table.waiting_keys},
                              {"rows_in_memory", table.rows_in_memory},
                              {"rows_on_disk", table.rows - table.rows_in_memory}}
                             .dump());
      return;
    }
    fmt::print("examples    {}, of which {} held out\n", FormatCount(census_.examples),
               FormatCount(metrics.examples()));
    if (auc) fmt::print("AUC         {:.6f}\n", *auc);
    if (logloss) fmt::print("logloss     {:.6f}\n", *logloss);
    if (trained != 0) fmt::print("throughput  {} examples/s\n", FormatCount(rate));
    fmt::print("rows        {}: {} in memory, {} on disk\n", FormatCount(table.rows),
               FormatCount(table.rows_in_memory), FormatCount(table.rows - table.rows_in_memory));
    if (table.waiting_keys != 0)
      fmt::print("waiting     {} keys\n", FormatCount(table.waiting_keys));
  }

  // Visits this trainer's share of the held-out examples, or of the training examples.
  Status ForEachOwnExample(bool held_out, absl::FunctionRef<Status(Example&)> visit) const {
    uint64_t number = 0;
    uint64_t of_this_kind = 0;
    return ForEachExample(arguments_.data, [&](Example& example, uint64_t) {
      const bool own =
          census_.IsHeldOut(number++) == held_out && of_this_kind++ % role_.workers == role_.index;
      return own ? visit(example) : OkStatus();
    });
  }

  const TrainArguments& arguments_;
  const Census census_;
  const Role role_;
  Store& store_;
  Group* const group_;
  std::atomic<uint64_t> steps_ = 0;
  // Keeps two threads from shrinking at once, when both could advance the clock to the same value.
  Mutex shrink_mutex_;
  // The examples trained in this epoch, and the sum of their losses.
  std::atomic<uint64_t> trained_ = 0;
  std::atomic<double> loss_ = 0;
  double seconds_ = 0;  // The duration of all epochs.
};

}  // namespace

Status Train(const TrainArguments& arguments) {
  ASSIGN_OR_RETURN(const Role role, Role::FromEnvironment());
  StoreArgument where = arguments.store;
  if (where.location.empty() && !role.servers.empty())
    where.location = fmt::format("grpc://{}", fmt::join(role.servers, ","));
  if (role.is_server) return InvalidArgument("the environment makes this process a server");
  if (role.workers > 1 && !where.remote())
    return InvalidArgument("the environment has {} trainers, and they need servers to share",
                           role.workers);

  // Check the settings now, since reading the files may take long.
  if (arguments.table.embed_optimizer.empty() || !arguments.table.accessor.empty())
    RETURN_IF_ERROR(arguments.table.ApplyTo({.dim = 2}).status());

  // A lone trainer checks the files before OpenStore can create a directory. Several trainers join
  // their group first, because the check may take longer than the timeout for joining.
  StatusOr<Census> census =
      role.workers == 1 ? CheckData(arguments.data, /*describe=*/true) : Census();
  RETURN_IF_ERROR(census.status());
  ASSIGN_OR_RETURN(const std::unique_ptr<Store> store, OpenStore(where, IfMissing::kCreate));
  std::unique_ptr<Group> group;
  if (role.workers > 1) {
    ASSIGN_OR_RETURN(const auto timeout, TimeoutOf(*store));
    ASSIGN_OR_RETURN(group, Group::Join(*store, {"train", role.workers_job(), role.index,
                                                 role.workers, timeout}));
    census = CheckData(arguments.data, /*describe=*/role.index == 0);
    if (census.ok()) RETURN_IF_ERROR(group->Barrier(kLongestTimeout));
  }
  const Status status =
      census.ok() ? Trainer(arguments, *census, role, *store, group.get()).Run() : census.status();
  if (group && !status.ok()) group->Abort(MessageOf(status));
  group.reset();
  return status.ok() ? store->Close() : status;
}

}  // namespace sparsekv
