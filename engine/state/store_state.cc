#include "engine/state/store_state.h"

#include <absl/cleanup/cleanup.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <list>

#include "accessor/row_converter.h"

namespace sparsekv {
namespace {

// A write starts over when a load, drop or configure replaces its variable before it commits.
constexpr int kMaxWriteAttempts = 100;
// Shrinks spared fewer rows when the log had version 1. Replay must follow the rules of that time.
constexpr Leniency kLeniencyOfLogVersion1{.least_expired_age = 1, .grace_periods = 0};

Status CheckCurrent(const Variable& variable) ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
  if (!variable.retired && !variable.frozen) return OkStatus();
  return Aborted("variable \"{}\" is being replaced or configured by another call", variable.name);
}

Status CheckSameSpec(const Variable& existing, const VariableSpec& spec) {
  if (existing.accessor.spec() == spec) return OkStatus();
  const Json whole = EncodeSpec(existing.accessor.spec());
  Json present = whole;
  Json wanted = EncodeSpec(spec);
  for (const auto& [field, value] : whole.items()) {
    if (!wanted.contains(field) || wanted[field] != value) continue;
    present.erase(field);
    wanted.erase(field);
  }
  return InvalidArgument(
      "variable \"{}\" exists with {}, and not {}; configure it, or drop it first", existing.name,
      present.dump(), wanted.dump());
}

std::string ConfigureChange(const Variable& variable) {
  return Json{{"configure", variable.name}, {"spec", EncodeSpec(variable.accessor.spec())}}.dump();
}

std::string ShrinkChange(const Shrinkage& shrinkage) {
  Json change{{"shrink", shrinkage.now}, {"min_norm", shrinkage.min_norm}};
  if (shrinkage.clock_origin) change["clock_origin"] = *shrinkage.clock_origin;
  return change.dump();
}

}  // namespace

Status StoreState::Write(const Origin& origin, std::span<const WriteOp> ops,
                         MergedWrite::Values values) {
  if (ops.size() > kMaxOps) return InvalidArgument("one write may have {} parts at most", kMaxOps);
  return WriteUntilCurrent({origin, ops, values}).status();
}

StatusOr<size_t> StoreState::Shrink(const WriteOp& erase, Shrinkage shrinkage, const Table* table) {
  return WriteUntilCurrent({.ops = {&erase, 1}, .shrinkage = shrinkage, .table = table});
}

StatusOr<size_t> StoreState::WriteUntilCurrent(const WriteArguments& arguments) {
  for (int attempt = 1;; ++attempt) {
    bool stale = false;
    StatusOr<size_t> erased = TryWrite(arguments, stale);
    if (!stale || attempt == kMaxWriteAttempts) return erased;
  }
}

StatusOr<size_t> StoreState::TryWrite(const WriteArguments& arguments, bool& stale) {
  const auto& [origin, ops, values, shrinkage, table] = arguments;
  // Commit checks this again under the commit lock. Checking early saves a retry from the work
  // below, and from any errors in it.
  ASSIGN_OR_RETURN(const bool applied, commit_order_.ledger().Applied(origin));
  if (applied) {
    AwaitEarlierWrites(ops);
    return 0;
  }

  std::list<RowWrite> writes;
  RequestSize size;
  for (const WriteOp& op : ops) {
    ASSIGN_OR_RETURN(VariablePtr variable, catalog_.Get(op.variable));
    RETURN_IF_ERROR(catalog_.WaitUntilThawed(*variable));
    if (table != nullptr && table != variable->table.get())
      return Aborted("variable \"{}\" was replaced during the shrink", variable->name);
    ASSIGN_OR_RETURN(MergedWrite merged,
                     MergedWrite::From(op, variable->schema(), tiers_->routes(), size, values));
    writes.emplace_back(std::move(variable), op, std::move(merged), leniency_, shrinkage);
  }
  RETURN_IF_ERROR(tiers_->WaitForRoom());
  for (RowWrite& write : writes) RETURN_IF_ERROR(write.Prepare());

  const auto check = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
    Status status;
    for (const RowWrite& write : writes) status.Update(CheckCurrent(write.variable()));
    stale = !status.ok();
    return status;
  };
  const auto sequence = [&] {
    for (RowWrite& write : writes) write.Sequence();
  };
  const std::string change = shrinkage ? ShrinkChange(*shrinkage) : "";
  ASSIGN_OR_RETURN(const bool committed,
                   commit_order_.Commit({origin, change, ops}, check, sequence));
  if (!committed) {
    AwaitEarlierWrites(ops);
    return 0;
  }
  size_t erased = 0;
  for (RowWrite& write : writes) erased += write.Apply();
  return erased;
}

void StoreState::AwaitEarlierWrites(std::span<const WriteOp> ops) {
  for (const WriteOp& op : ops) {
    const VariablePtr variable = catalog_.Find(op.variable);
    if (!variable) continue;
    uint64_t turn = 0;
    commit_order_.WithCommitsPaused([&] { turn = variable->table->TakeTurn(); });
    variable->table->PassTurn(turn);
  }
}

Status StoreState::Create(const Origin& origin, std::string_view name, const VariableSpec& spec,
                          const WriteOp* first_rows) {
  RETURN_IF_ERROR(CheckCreate(name, spec, first_rows));
  VariablePtr existing = catalog_.Find(name);
  if (existing) return CheckSameSpec(*existing, spec);

  const VariablePtr variable = NewVariable(*tiers_, name, spec, StoredSeed(spec, name));
  if (first_rows != nullptr) RETURN_IF_ERROR(WriteUnlogged(variable, *first_rows, leniency_));
  const std::string change = Json{{"create", name}, {"spec", EncodeSpec(spec)}}.dump();
  const auto check = [&] {
    existing = catalog_.Find(name);
    return existing ? absl::AlreadyExistsError("") : catalog_.CheckRoomFor(1);
  };
  const auto add = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
    std::ignore = catalog_.Put(variable);
  };
  const Status status =
      commit_order_
          .Commit({origin, change, {first_rows, first_rows != nullptr ? 1U : 0U}}, check, add)
          .status();
  return existing ? CheckSameSpec(*existing, spec) : status;
}

Status StoreState::Drop(const Origin& origin, std::string_view name) {
  RETURN_IF_ERROR(CheckName(name));
  const std::string change = Json{{"drop", name}}.dump();
  const auto check = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) -> Status {
    ASSIGN_OR_RETURN(const VariablePtr variable, catalog_.Get(name));
    return CheckCurrent(*variable);
  };
  VariablePtr dropped;
  const auto remove = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
    dropped = catalog_.Remove(name);
  };
  return commit_order_.Commit({origin, change}, check, remove).status();
}

Status StoreState::Respecify(const VariablePtr& variable, const VariableSpec& spec) {
  const auto next =
      std::make_shared<Variable>(variable->name, spec, variable->accessor.stored_seed());
  next->table = variable->table;
  const std::string change = ConfigureChange(*next);
  const auto check = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
    return CheckCurrent(*variable);
  };
  const auto replace = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
    next->SetCounters(variable->counters());
    next->saves = variable->saves;
    std::ignore = catalog_.Put(next);
  };
  return commit_order_.Commit({.catalog_change = change}, check, replace).status();
}

Status StoreState::InstallRewritten(const VariablePtr& rewritten, const Variable& old) {
  return Install({&rewritten, 1}, ConfigureChange(*rewritten), &old);
}

Status StoreState::InstallLoaded(std::span<const VariablePtr> built, const LoggedLoad& load) {
  return Install(built, Encode(load).dump(), nullptr);
}

Status StoreState::Install(std::span<const VariablePtr> built, const std::string& change,
                           const Variable* frozen) {
  const auto check = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) -> Status {
    size_t added = 0;
    for (const VariablePtr& variable : built) {
      const VariablePtr old = catalog_.Find(variable->name);
      if (old && old.get() != frozen) RETURN_IF_ERROR(CheckCurrent(*old));
      if (!old) ++added;
    }
    return catalog_.CheckRoomFor(added);
  };
  std::vector<VariablePtr> replaced;
  const auto install = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
    for (const VariablePtr& variable : built) replaced.push_back(catalog_.Put(variable));
  };
  return commit_order_.Commit({.catalog_change = change}, check, install).status();
}

Status StoreState::RecordGroup(const std::string& name, const std::string& json) {
  const std::string change = Json{{"group", name}, {"members", json}}.dump();
  return commit_order_
      .Commit({.catalog_change = change}, OkStatus,
              [&] { commit_order_.ledger().SetGroup(name, json); })
      .status();
}

Status StoreState::Freeze(const VariablePtr& variable) {
  Status status;
  uint64_t turn = 0;
  commit_order_.WithCommitsPaused([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
    status = CheckCurrent(*variable);
    if (!status.ok()) return;
    variable->frozen = true;
    turn = variable->table->TakeTurn();
  });
  if (status.ok()) variable->table->PassTurn(turn);
  return status;
}

Status StoreState::Replay(Receipt place, const LogRecord& record, const Files& files,
                          const Path& root, const RowProgress& progress) {
  commit_order_.ReplayAs(place.run);
  if (record.version == 1) leniency_ = kLeniencyOfLogVersion1;
  const absl::Cleanup back_to_present_rules = [&] { leniency_ = {}; };
  RETURN_IF_ERROR(
      record.catalog_change.empty()
          ? Write(record.origin, record.ops, MergedWrite::Values::kAny)
          : CatchBadJson([&] { return ReplayCatalogChange(record, files, root, progress); }));
  if (commit_order_.ledger().Latest().position == place.position) return OkStatus();
  return DataLoss("the record repeats an earlier one");
}

Status StoreState::ReplayCatalogChange(const LogRecord& record, const Files& files,
                                       const Path& root, const RowProgress& progress) {
  ASSIGN_OR_RETURN(const Json change, ParseJson(record.catalog_change));
  if (change.contains("drop")) return Drop(record.origin, change["drop"].get<std::string>());
  if (change.contains("group")) return RecordGroup(change["group"], change.at("members"));
  if (change.contains("shrink")) {
    Shrinkage shrinkage{change["shrink"], change.at("min_norm")};
    if (change.contains("clock_origin"))
      shrinkage.clock_origin = change["clock_origin"].get<int64_t>();
    if (record.ops.size() != 1 || record.ops[0].kind != WriteKind::kErase ||
        shrinkage.now > kMaxClock || !CheckShrink({shrinkage.clock_origin}).ok())
      return DataLoss("a shrink's record is malformed");
    return Shrink(record.ops[0], shrinkage, nullptr).status();
  }
  if (change.contains("load")) {
    LoggedLoad load = DecodeLoad(change);
    const PartSource source = PartSource::In(files, root / load.directory, progress);
    std::vector<VariablePtr> built;
    for (LoadPlan& plan : load.plans) {
      plan.how.leniency = leniency_;
      ASSIGN_OR_RETURN(built.emplace_back(), BuildFromParts(*tiers_, source, plan));
    }
    return InstallLoaded(built, load);
  }
  const VariableSpec spec = DecodeSpec(change.at("spec"));
  if (change.contains("create")) {
    return Create(record.origin, change["create"].get<std::string>(), spec,
                  record.ops.empty() ? nullptr : record.ops.data());
  }
  ASSIGN_OR_RETURN(const VariablePtr variable,
                   catalog_.Get(change.at("configure").get<std::string>()));
  if (KeepsRows(variable->accessor.spec(), spec)) return Respecify(variable, spec);
  ASSIGN_OR_RETURN(const VariablePtr rewritten, BuildFromRows(*variable, spec, progress));
  return InstallRewritten(rewritten, *variable);
}

}  // namespace sparsekv
