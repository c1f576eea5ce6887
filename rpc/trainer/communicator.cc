// Communicator. It passes pushes to the TrainingMode, and most other calls straight to the store.
#include "sparsekv/communicator.h"

#include <algorithm>
#include <numeric>

#include "accessor/dense.h"
#include "accessor/vectors.h"
#include "base/call_gate.h"
#include "base/logging.h"
#include "base/mutex.h"
#include "rpc/trainer/training_mode.h"
#include "sparsekv/fleet.h"

namespace sparsekv {
namespace {

constexpr uint64_t kMaxGeoBytes = kGiB;
constexpr size_t kMatrixPieceBytes = 16 * kMiB;

Status FillIn(Store& store, Communicator::Options& options) {
  if (!options.rank || !options.world_size || !options.job) {
    ASSIGN_OR_RETURN(const Role role, Role::FromEnvironment());
    options.rank = options.rank.value_or(role.index);
    options.world_size = options.world_size.value_or(role.workers);
    options.job = options.job.value_or(role.workers_job());
  }
  ASSIGN_OR_RETURN(const auto timeout, TimeoutOf(store));
  options.timeout = options.timeout.value_or(timeout);
  RETURN_IF_ERROR(CheckTimeout(*options.timeout));
  RETURN_IF_ERROR(CheckRank(*options.rank, *options.world_size));
  if (options.threads == 0 || options.queue_size == 0 || options.geo_steps == 0)
    return InvalidArgument("threads, queue_size and geo_steps must be at least 1");
  if (options.geo_memory_bytes > kMaxGeoBytes)
    return InvalidArgument("the local copy may take {} GiB at most", kMaxGeoBytes / kGiB);
  return OkStatus();
}

StatusOr<std::unique_ptr<TrainingMode>> NewMode(const TrainingMode::Context& context) {
  if (context.options.mode == Communicator::Mode::kGeo) return NewGeoMode(context);
  if (context.options.mode == Communicator::Mode::kAsync) return NewAsyncMode(context);
  return NewSyncMode(context);
}

class TrainerStore final : public Communicator {
 public:
  TrainerStore(Store& store, Options options) : store_(store), options_(std::move(options)) {}
  ~TrainerStore() override {
    LogIfError(TrainerStore::Close(), "a communicator failed as it closed");
  }

  Status Start() override {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    const MutexLock lifecycle(lifecycle_mutex_);
    if (IsRunning()) return OkStatus();
    const auto run = std::make_shared<Run>();
    // Starting again must not replace the group while a slower trainer is still in it.
    ASSIGN_OR_RETURN(run->member,
                     Member::Join(store_,
                                  {std::string(kTrainersGroup), *options_.job, *options_.rank,
                                   *options_.world_size, *options_.timeout},
                                  {.on_all_servers = true, .after = last_group_}));
    last_group_ = run->member->id();
    ASSIGN_OR_RETURN(run->mode, NewMode({store_, *run->member, options_}));
    const MutexLock lock(mutex_);
    run_ = run;
    return OkStatus();
  }

  Status Stop() override {
    const MutexLock lifecycle(lifecycle_mutex_);
    const std::shared_ptr<Run> run = Current();
    if (!run) return OkStatus();
    Status status = run->member->Fail(run->mode->Finish());
    status.Update(run->member->failure());
    status.Update(run->member->Leave());
    const MutexLock lock(mutex_);
    run_.reset();
    return run->member->FailureWasReported() ? OkStatus() : status;
  }

  void Abort(std::string_view reason) override {
    if (const std::shared_ptr<Run> run = Current()) {
      if (!run->member->FailureWasReported())
        LogIfError(run->member->failure(), "a communicator had failed before it was aborted");
      run->member->Abort(reason);
    }
    // Its error is the abort itself, or the failure above.
    Stop().IgnoreError();
  }

  bool IsRunning() const override { return Current() != nullptr; }
  const Options& options() const override { return options_; }

  Status Step() override { return WhileRunning(&TrainingMode::Step); }
  Status FinishThread() override { return WhileRunning(&TrainingMode::FinishThread); }
  Status Flush() override {
    return WithRun([](Run* run) { return run != nullptr ? run->mode->Flush() : OkStatus(); });
  }

  StatusOr<std::shared_ptr<Group>> Trainers() override {
    const std::shared_ptr<Run> run = Current();
    if (!run) return NotRunning();
    return std::shared_ptr<Group>(run, run->member.get());
  }

  Status Read(std::span<const ReadOp> ops) override {
    return WithRun([&](Run* run) {
      if (run == nullptr || options_.mode != Mode::kGeo) return store_.Read(ops);
      return CheckWithFreshSchemas([&](Lookup lookup) -> Status {
        for (const ReadOp& op : ops)
          RETURN_IF_ERROR(store_.FindSchema(op.variable, lookup).status());
        return run->mode->Read(ops);
      });
    });
  }

  Status Write(std::span<const WriteOp> ops) override {
    const size_t pushes = std::ranges::count(ops, WriteKind::kPush, &WriteOp::kind);
    return WithRun([&](Run* run) -> Status {
      if (run == nullptr) return pushes == 0 ? store_.Write(ops) : NotRunning();
      if (pushes == ops.size()) {
        RETURN_IF_ERROR(
            CheckWithFreshSchemas([&](Lookup lookup) { return CheckPushes(ops, lookup); }));
        return run->mode->Push(ops);
      }
      if (pushes != 0 && options_.mode == Mode::kSync)
        return InvalidArgument("in sync mode, pushes cannot share a call with other writes");
      RETURN_IF_ERROR(run->mode->BeforeDirectCall());
      return run->member->Write(ops);
    });
  }

  Status Create(std::string_view name, const VariableSpec& spec,
                const WriteOp* first_rows) override {
    return WithRun([&](Run*) { return store_.Create(name, spec, first_rows); });
  }
  Status Prefetch(std::string_view name, std::span<const Key> keys) override {
    return WithRun([&](Run*) { return store_.Prefetch(name, keys); });
  }
  StatusOr<StoreStats> Stats(std::optional<std::string_view> name) override {
    StatusOr<StoreStats> stats;
    RETURN_IF_ERROR(WithRun([&](Run*) { return (stats = store_.Stats(name)).status(); }));
    return stats;
  }

  StatusOr<std::shared_ptr<const KnownSchema>> FindSchema(std::string_view name,
                                                          Lookup lookup) override {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    return store_.FindSchema(name, lookup);
  }

  Status Drop(std::string_view name) override {
    return CallDirectly([&] { return store_.Drop(name); });
  }
  Status Configure(std::string_view name, const SpecChanges& changes) override {
    return CallDirectly([&] { return store_.Configure(name, changes); });
  }
  StatusOr<uint64_t> Shrink(std::string_view name, const ShrinkOptions& options) override {
    return CallDirectly([&] { return store_.Shrink(name, options); });
  }
  StatusOr<ScanBatch> Scan(std::string_view name, std::span<const std::string> columns,
                           ScanCursor& cursor) override {
    return CallDirectly([&] { return store_.Scan(name, columns, cursor); });
  }
  StatusOr<PendingSave> StartSave(std::optional<std::string_view> name,
                                  const std::string& directory,
                                  const SaveOptions& options) override {
    return CallDirectly([&] { return store_.StartSave(name, directory, options); });
  }
  StatusOr<std::optional<std::string>> LoadSave(std::optional<std::string_view> name,
                                                const std::string& directory,
                                                const LoadOptions& options) override {
    return CallDirectly([&] { return store_.LoadSave(name, directory, options); });
  }
  Status DeleteSave(const std::string& directory) override {
    return WithRun([&](Run*) { return store_.DeleteSave(directory); });
  }
  Status AcceptLoss() override {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    return store_.AcceptLoss();
  }

  // The first Stop ends the calls that are waiting, so that the gate can close. The second undoes
  // any Start that ran in between.
  Status Close() override {
    closing_ = true;
    Status status = Stop();
    gate_.Close();
    status.Update(Stop());
    return status;
  }

 private:
  // What exists from Start to Stop. Calls in progress share it, and keep it alive.
  struct Run {
    std::unique_ptr<Member> member;
    std::unique_ptr<TrainingMode> mode;
  };

  std::shared_ptr<Run> Current() const {
    const MutexLock lock(mutex_);
    return run_;
  }

  // Runs `call` with the current run, or with null if the communicator is stopped. If the group has
  // failed, it returns that failure instead.
  Status WithRun(absl::FunctionRef<Status(Run*)> call) {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    const std::shared_ptr<Run> run = Current();
    Status status = run ? run->member->failure() : OkStatus();
    if (status.ok()) status = call(run.get());
    if (run) status = run->member->NoteReported(status);
    return closing_ && absl::IsFailedPrecondition(status)
               ? FailedPrecondition("the store is closed")
               : status;
  }

  Status WhileRunning(Status (TrainingMode::*method)()) {
    return WithRun(
        [&](Run* run) { return run != nullptr ? std::invoke(method, *run->mode) : NotRunning(); });
  }

  template <typename Call>
  auto CallDirectly(const Call& call) -> decltype(call()) {
    RETURN_IF_ERROR(WithRun(
        [](Run* run) { return run != nullptr ? run->mode->BeforeDirectCall() : OkStatus(); }));
    return call();
  }

  // Checks pushes before they are buffered. Once they are summed with others, one bad push would
  // make the store refuse them all.
  Status CheckPushes(std::span<const WriteOp> ops, Lookup lookup) {
    // A push that is only queued must not wait for a server, so an old schema will do. In geo mode
    // the push is applied here.
    const bool old_will_do = lookup == Lookup::kCacheFirst && options_.mode != Mode::kGeo;
    RequestSize size;
    for (const WriteOp& op : ops) {
      ASSIGN_OR_RETURN(auto schema,
                       store_.FindSchema(op.variable, old_will_do ? Lookup::kCacheOnly : lookup));
      if (!schema) {
        ASSIGN_OR_RETURN(schema, store_.FindSchema(op.variable, lookup));
      }
      RETURN_IF_ERROR(CheckWrite(op, schema->view(), size));
    }
    return OkStatus();
  }

  Store& store_;
  const Options options_;
  CallGate gate_;
  std::atomic<bool> closing_ = false;
  Mutex lifecycle_mutex_;  // Keeps Start and Stop apart.
  uint64_t last_group_ ABSL_GUARDED_BY(lifecycle_mutex_) = 0;
  mutable Mutex mutex_;
  std::shared_ptr<Run> run_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

StatusOr<std::unique_ptr<Communicator>> Communicator::Open(Store& store, const Options& options) {
  Options filled = options;
  RETURN_IF_ERROR(FillIn(store, filled));
  return std::make_unique<TrainerStore>(store, std::move(filled));
}

Status Communicator::InitParams(DenseValues& values) {
  ASSIGN_OR_RETURN(const auto trainers, Trainers());
  RETURN_IF_ERROR(OnFirstRank(*trainers, options().rank == 0U, [&]() -> Status {
    for (const auto& [name, value] : values) {
      ASSIGN_OR_RETURN(const DenseVariable variable, Dense(name));
      RETURN_IF_ERROR(variable.Assign(value));
    }
    return OkStatus();
  }));
  if (options().mode == Mode::kGeo) RETURN_IF_ERROR(Flush());
  Status status;
  for (auto& [name, value] : values) {
    const StatusOr<DenseVariable> variable = Dense(name);
    if (variable.ok()) value.resize(ElementCount(variable->shape()));
    status.Update(variable.ok() ? variable->Pull(value) : variable.status());
  }
  // No trainer may push before all have pulled.
  status.Update(trainers->Barrier());
  return status;
}

StatusOr<Communicator::DenseValues> Communicator::PullDense() {
  ASSIGN_OR_RETURN(const StoreStats stats, Stats());
  DenseValues values;
  std::vector<std::vector<Key>> keys;
  std::vector<ReadOp> reads;
  for (const VariableStats& variable : stats.variables) {
    if (!variable.spec.shape) continue;
    const DenseBlocks blocks(*variable.spec.shape);
    std::vector<float>& value = values[variable.name];
    value.resize(blocks.padded_elements());
    reads.push_back({variable.name,
                     keys.emplace_back(blocks.KeysOf(variable.name)),
                     {{kWeights, std::as_writable_bytes(std::span(value))}}});
  }
  RETURN_IF_ERROR(Read(reads));
  for (const VariableStats& variable : stats.variables) {
    if (variable.spec.shape) values[variable.name].resize(ElementCount(*variable.spec.shape));
  }
  return values;
}

StatusOr<Communicator::DenseValues> Communicator::Recv() {
  RETURN_IF_ERROR(Flush());
  return PullDense();
}

Status Communicator::PushSparseParam(std::string_view name, std::span<const float> matrix) {
  ASSIGN_OR_RETURN(const SparseVariable variable, Sparse(name));
  ASSIGN_OR_RETURN(const VariableSpec spec, Spec(name));
  if (matrix.size() % spec.dim != 0 || !AllFinite(matrix))
    return InVariable(InvalidArgument("the matrix must have finite rows of {}", spec.dim), name);
  const size_t piece = kMatrixPieceBytes / (sizeof(Key) + spec.dim * sizeof(float));
  std::vector<Key> keys;
  for (size_t first = 0; first < matrix.size() / spec.dim; first += piece) {
    keys.resize(std::min(piece, matrix.size() / spec.dim - first));
    std::iota(keys.begin(), keys.end(), first);
    RETURN_IF_ERROR(
        variable.Assign(keys, matrix.subspan(first * spec.dim, keys.size() * spec.dim)));
  }
  return OkStatus();
}

}  // namespace sparsekv
