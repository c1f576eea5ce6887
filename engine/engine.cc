#include "engine/engine.h"

#include <nlohmann/json.hpp>

#include "base/interrupt.h"
#include "base/logging.h"
#include "base/system_limits.h"
#include "engine/variable/row_read.h"
#include "table/prefetcher.h"

namespace sparsekv {
namespace {

uint64_t DefaultBudgetBytes(const LargeScaleKV::Options& options, uint32_t stores_on_machine) {
  // A store that can spill takes half of the memory, not three quarters, to leave room for the page
  // cache.
  const uint64_t quarters = options.dir.empty() && !options.source ? 3 : 2;
  return MemoryLimitBytes() / 4 * quarters / std::max(stores_on_machine, 1U);
}

Status CheckOptions(const LargeScaleKV::Options& options) {
  if (options.memory_bytes < LargeScaleKV::kMinMemoryBytes) {
    return InvalidArgument("the memory budget must be at least {} MiB, not {} bytes",
                           LargeScaleKV::kMinMemoryBytes / kMiB, options.memory_bytes);
  }
  if (options.server_count < 1 || options.server_count > kPartitions ||
      options.server_index >= options.server_count) {
    return InvalidArgument(
        "server {} of {} is impossible: the count is from 1 to {}, and the index counts from 0",
        options.server_index, options.server_count, kPartitions);
  }
  return CheckLocalPath(options.dir);
}

}  // namespace

StatusOr<std::unique_ptr<LargeScaleKV>> LargeScaleKV::Open(const Options& options) {
  return Engine::Open(options, {});
}

StatusOr<Engine::Options> Engine::Complete(Options options, const Tuning& tuning) {
  if (options.memory_bytes == 0)
    options.memory_bytes = DefaultBudgetBytes(options, tuning.stores_on_machine);
  RETURN_IF_ERROR(CheckOptions(options));
  return options;
}

StatusOr<std::unique_ptr<Engine>> Engine::Open(Options options, const Tuning& tuning) {
  ASSIGN_OR_RETURN(options, Complete(std::move(options), tuning));
  const TierOptions tiers{
      .range = PartitionRange().Piece(options.server_index, options.server_count),
      .memory_bytes = options.memory_bytes,
      .files = tuning.files,
      .shards = tuning.shards,
      .max_resident_rows = tuning.max_resident_rows,
      .direct_reads = tuning.direct_reads,
      .shared_budget = tuning.shared_budget};
  Storage storage;
  if (options.source) {
    ASSIGN_OR_RETURN(storage, CopySource(options, tiers));
  } else if (options.dir.empty()) {
    RETURN_IF_ERROR(OpenEmptyState(tiers, storage));
  } else {
    ASSIGN_OR_RETURN(storage.directory,
                     DataDirectory::Open({options, tiers, tuning.log_bytes_per_point,
                                          tuning.on_recovery, tuning.as_backup}));
  }
  return std::make_unique<Engine>(options, tuning.files, std::move(storage));
}

Engine::Engine(Options options, Files files, Storage storage)
    : options_(std::move(options)),
      files_(std::move(files)),
      storage_(std::move(storage)),
      directory_(storage_.directory.get()),
      state_(storage_.state()),
      changes_(std::make_unique<OpenChanges>(state_, directory_)),
      began_blank_(state_.cluster().id == 0),
      prefetcher_(state_.tiers().disk() != nullptr ? std::make_unique<Prefetcher>(state_.tiers())
                                                   : nullptr),
      jobs_(NewJobs({})) {}

Engine::~Engine() { LogIfError(Engine::Close(), "the store did not close cleanly"); }

Status Engine::BecomePrimary(Backups& backups) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  RETURN_IF_ERROR(directory_->StartRun(&backups));
  changes_ = std::make_unique<OpenChanges>(state_, directory_);
  began_blank_ = state_.cluster().id == 0;
  return OkStatus();
}

Status Engine::Close(bool make_point) {
  const MutexLock lock(close_mutex_);
  if (gate_.closed()) return OkStatus();
  coordinator_.Close();
  gate_.Close();
  prefetcher_.reset();
  changes_.reset();
  const Storage closing = std::move(storage_);
  return closing.directory ? closing.directory->Close(make_point) : OkStatus();
}

StatusOr<Receipt> Engine::Change(absl::FunctionRef<Status()> change) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  if (options_.source) return ReadOnly();
  if (directory_ != nullptr) RETURN_IF_ERROR(directory_->WaitForLogRoom());
  RETURN_IF_ERROR(change());
  return state_.commit_order().Acknowledge();
}

WriteCopy Engine::CopyOf(std::span<const WriteOp> ops) const {
  const bool logged = directory_ != nullptr && options_.durability != Durability::kNone;
  return {ops, logged ? WriteCopy::Arrays::kKeysAndValues : WriteCopy::Arrays::kKeys};
}

Status Engine::Create(std::string_view name, const VariableSpec& spec, const WriteOp* first_rows) {
  if (first_rows == nullptr) return CreateFrom({}, name, spec, nullptr).status();
  return CreateFrom({}, name, spec, CopyOf({first_rows, 1}).ops().data()).status();
}

Status Engine::WriteOnce(WriteId id, std::span<const WriteOp> ops) {
  return WriteFrom({id.writer, id.sequence}, CopyOf(ops).ops()).status();
}

StatusOr<Receipt> Engine::ChangeAlone(const Origin& origin, std::string_view name,
                                      std::span<const WriteOp> first_rows,
                                      absl::FunctionRef<Status(Json& edits)> plan) {
  if (options_.source) return ReadOnly();
  const auto keep_waiting = [&] {
    if (std::chrono::system_clock::now() <= origin.deadline && !gate_.closed())
      return CheckInterrupt();
    return Unavailable("another change of the variable is under way");
  };
  ASSIGN_OR_RETURN(const auto change,
                   changes_->Begin(0, Scope::value_type{std::string(name)}, keep_waiting));
  ASSIGN_OR_RETURN(const bool applied, state_.commit_order().ledger().Applied(origin));
  Json edits = Json::array();
  if (!applied) RETURN_IF_ERROR(plan(edits));
  if (edits.empty()) return state_.commit_order().Acknowledge();
  const std::string text = EncodeChange(0, edits);
  RETURN_IF_ERROR(change->Stage({origin, text, {first_rows.begin(), first_rows.end()}}, nullptr,
                                nullptr, nullptr));
  return change->Decide(/*sync=*/false);
}

StatusOr<Receipt> Engine::CreateFrom(const Origin& origin, std::string_view name,
                                     const VariableSpec& spec, const WriteOp* first_rows) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  RETURN_IF_ERROR(CheckCreate(name, spec, first_rows));
  return ChangeAlone(origin, name, {first_rows, first_rows != nullptr ? 1U : 0U}, [&](Json& edits) {
    if (const VariablePtr present = state_.catalog().Find(name))
      return CheckSameSpec(name, present->accessor.spec(), spec);
    edits.push_back(CreateEdit(name, spec));
    return OkStatus();
  });
}

StatusOr<Receipt> Engine::DropFrom(const Origin& origin, std::string_view name) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  RETURN_IF_ERROR(CheckName(name));
  return ChangeAlone(origin, name, {}, [&](Json& edits) {
    edits.push_back(DropEdit(name));
    return OkStatus();
  });
}

StatusOr<Receipt> Engine::WriteFrom(const Origin& origin, std::span<const WriteOp> ops) {
  return Change([&] { return state_.Write(origin, ops); });
}

Status Engine::Read(std::span<const ReadOp> ops) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  if (storage_.follower) return storage_.follower->Read(ops, 0).status();
  RequestSize size;
  // The reads that may miss memory come last, and all together.
  std::vector<std::pair<VariablePtr, const ReadOp*>> spilled;
  for (const ReadOp& op : ops) {
    ASSIGN_OR_RETURN(VariablePtr variable, state_.catalog().Get(op.variable));
    if (ops.size() > 1 && variable->table->spilled()) {
      RETURN_IF_ERROR(CheckRead(op, variable->schema(), size).status());
      spilled.emplace_back(std::move(variable), &op);
    } else {
      RETURN_IF_ERROR(ReadRows(*variable, op, size));
    }
  }
  if (spilled.empty()) return OkStatus();
  return state_.tiers().disk()->InParallel(spilled.size(), [&](size_t i) {
    RequestSize counted_above;
    return ReadRows(*spilled[i].first, *spilled[i].second, counted_above);
  });
}

StatusOr<uint64_t> Engine::ReadSave(std::span<const ReadOp> ops, uint64_t wanted) {
  if (!options_.source || !options_.source->follow) {
    RETURN_IF_ERROR(Read(ops));
    return 0;
  }
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  return storage_.follower->Read(ops, wanted);
}

StatusOr<ShownSave> Engine::Shown(uint64_t wanted, bool with_attachment) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  if (storage_.follower) return storage_.follower->Shown(wanted, with_attachment);
  return storage_.shown ? storage_.shown(with_attachment) : ShownSave();
}

SavesOnOffer Engine::saves_on_offer() {
  const auto pass = gate_.Enter();
  return pass.ok() && storage_.follower ? storage_.follower->offer() : SavesOnOffer();
}

std::optional<SaveFollower::Ages> Engine::follower_ages() {
  const auto pass = gate_.Enter();
  return pass.ok() && storage_.follower ? std::optional(storage_.follower->ages()) : std::nullopt;
}

Status Engine::Prefetch(std::string_view name, std::span<const Key> keys) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  ASSIGN_OR_RETURN(const VariablePtr variable, state_.catalog().Get(name));
  if (prefetcher_)
    prefetcher_->Add(variable->table, keys.first(std::min(keys.size(), kMaxPrefetchKeys)));
  return OkStatus();
}

StatusOr<ScanBatch> Engine::Scan(std::string_view name, std::span<const std::string> columns,
                                 ScanCursor& cursor) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  if (storage_.follower) storage_.follower->AwaitMerge();
  ASSIGN_OR_RETURN(const VariablePtr variable, state_.catalog().Get(name));
  return ScanRows(*variable, columns, cursor);
}

StatusOr<StoreStats> Engine::Describe(std::optional<std::string_view> name, bool exact) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  if (exact && storage_.follower) storage_.follower->AwaitMerge();
  std::vector<VariablePtr> variables;
  if (name) {
    ASSIGN_OR_RETURN(variables.emplace_back(), state_.catalog().Get(*name));
  } else {
    variables = state_.catalog().All();
  }
  StoreStats stats{.memory_bytes = state_.tiers().pool().used(),
                   .budget_bytes = options_.memory_bytes};
  for (const VariablePtr& variable : variables) {
    const TableStats table = variable->table->stats();
    stats.variables.push_back({variable->name, variable->accessor.spec(), variable->steps,
                               static_cast<uint64_t>(table.keys.rows), table.rows_in_memory,
                               table.memory_bytes, table.disk_lookups,
                               static_cast<uint64_t>(table.keys.waiting),
                               variable->counters().users_clock(), variable->clock_is_set,
                               variable->writes, variable->accessor.stored_seed()});
  }
  if (const DiskTier* disk = state_.tiers().disk()) {
    stats.memory_bytes += disk->memory_bytes();
    stats.disk_bytes = disk->file_bytes();
  }
  if (directory_ != nullptr) stats.log_bytes = directory_->log_bytes();
  stats.background_errors = state_.tiers().errors().List();
  return stats;
}

Status Engine::Configure(std::string_view name, const SpecChanges& changes) {
  // If there is no such variable, this error lists those that exist.
  RETURN_IF_ERROR(FindSchema(name, Lookup::kFresh).status());
  return coordinator_.Configure(name, changes);
}

StatusOr<Store::PendingSave> Engine::StartSave(std::optional<std::string_view> name,
                                               const std::string& directory,
                                               const SaveOptions& options) {
  return coordinator_.StartSave(name, directory, options);
}

StatusOr<std::optional<std::string>> Engine::LoadSave(std::optional<std::string_view> name,
                                                      const std::string& directory,
                                                      const LoadOptions& options) {
  LoadOptions here = options;
  here.upload = false;
  return coordinator_.Load(name, directory, here);
}

StatusOr<std::vector<PhaseReply>> Engine::RunPhase(const View& /*view*/,
                                                   std::vector<PhaseRequest> requests) {
  ASSIGN_OR_RETURN(PhaseReply reply, jobs_->RunPhase(std::move(requests[0])));
  return std::vector{std::move(reply)};
}

std::unique_ptr<Jobs> Engine::NewJobs(JobRules rules) {
  return std::make_unique<Jobs>([this, rules = std::move(rules)](Job& job) -> Status {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    return RunJob({state_, *changes_, directory_, files_, options_.server_index,
                   options_.server_count, rules, options_.source, options_.dir},
                  job);
  });
}

StatusOr<Standing> Engine::DescribeStanding(const Evidence& evidence) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  Standing standing = StandingOf(state_, *changes_, evidence);
  standing.exempt = options_.source.has_value();
  standing.began_blank = began_blank_;
  const Backups* backups = state_.commit_order().backups();
  standing.stands_in = backups != nullptr && backups->HasLostRows(standing.cluster().version);
  return standing;
}

Status Engine::CheckRun(uint64_t run) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  return run == 0 || run == state_.commit_order().run() ? OkStatus()
                                                        : Stale("the server has restarted");
}

Status Engine::CheckUnchanged(std::optional<std::string_view> name, uint64_t catalog_stamp) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  RETURN_IF_ERROR(state_.barriers().AwaitDecision(name));
  return state_.catalog().CheckUnchanged(name, catalog_stamp);
}

Status Engine::CheckReceipt(Receipt receipt) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  return state_.commit_order().ledger().CheckReceipt(receipt);
}

StatusOr<Receipt> Engine::LatestReceipt() {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  return state_.commit_order().LatestCopied();
}

Status Engine::AwaitDurable() {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  return state_.commit_order().Acknowledge().status();
}

StatusOr<std::shared_ptr<const KnownSchema>> Engine::FindSchema(std::string_view name,
                                                                Lookup /*lookup*/) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  ASSIGN_OR_RETURN(const VariablePtr variable, state_.catalog().Get(name));
  return variable->known_schema;
}

std::optional<std::chrono::duration<double>> Engine::AgeOfLastSave() {
  const auto pass = gate_.Enter();
  if (!pass.ok() || state_.last_save.load().time_since_epoch().count() == 0) return std::nullopt;
  return std::chrono::steady_clock::now() - state_.last_save.load();
}

Status Engine::RecordGroup(const std::string& name, const std::string& json) {
  return Change([&] { return state_.RecordGroup(name, json); }).status();
}

StatusOr<RetryLedger::Groups> Engine::Groups() {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  return state_.commit_order().ledger().groups();
}

StatusOr<uint64_t> Engine::LastSequence(uint64_t writer) {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  const RetryLedger& ledger = state_.commit_order().ledger();
  if (ledger.IsTorn(writer))
    return Aborted("a step had reached only some servers when the cluster was resized");
  return ledger.LastSequence(writer);
}

StatusOr<std::shared_ptr<GroupHost>> Engine::SharedGroupHost(
    absl::FunctionRef<StatusOr<std::shared_ptr<GroupHost>>()> make) {
  const MutexLock lock(group_host_mutex_);
  if (!group_host_) {
    ASSIGN_OR_RETURN(group_host_, make());
  }
  return group_host_;
}

Status Engine::MakeRecoveryPoint() {
  ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
  return directory_ != nullptr ? directory_->MakeRecoveryPoint() : OkStatus();
}

}  // namespace sparsekv
