#include "engine/state/store_state.h"

#include <absl/cleanup/cleanup.h>
#include <nlohmann/json.hpp>

#include <list>

#include "engine/state/moved_rows.h"

namespace sparsekv {
namespace {

// A write starts over when a load, drop or configure replaces its variable, or a cut begins, before
// it commits.
constexpr int kMaxWriteAttempts = 100;
// Shrinks spared fewer rows when the log had version 1. Replay must follow the rules of that time.
constexpr Leniency kLeniencyOfLogVersion1{.least_expired_age = 1, .grace_periods = 0};

std::string ShrinkChange(const Shrinkage& shrinkage) {
  Json change{{"shrink", shrinkage.now}, {"min_norm", shrinkage.min_norm}};
  if (shrinkage.clock_origin) change["clock_origin"] = *shrinkage.clock_origin;
  return change.dump();
}

// The writes that may miss memory read the disk at the same time.
Status PrepareTogether(std::list<RowWrite>& writes, Tiers& tiers) {
  std::vector<RowWrite*> spilled;
  for (RowWrite& write : writes) {
    if (write.variable().table->spilled()) {
      spilled.push_back(&write);
    } else {
      RETURN_IF_ERROR(write.Prepare());
    }
  }
  if (spilled.empty()) return OkStatus();
  return tiers.disk()->InParallel(spilled.size(), [&](size_t i) { return spilled[i]->Prepare(); });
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
    bool start_over = false;
    StatusOr<size_t> erased = TryWrite(arguments, start_over);
    if (!start_over || attempt == kMaxWriteAttempts) return erased;
  }
}

StatusOr<size_t> StoreState::TryWrite(const WriteArguments& arguments, bool& start_over) {
  const auto& [origin, ops, values, shrinkage, table] = arguments;
  // Commit checks this again under the commit lock. Checking early saves a retry from the work
  // below, and from any errors in it.
  ASSIGN_OR_RETURN(const bool applied, commit_order_.ledger().Applied(origin));
  if (applied) {
    AwaitEarlierWrites(ops);
    return 0;
  }

  RETURN_IF_ERROR(barriers_.AwaitWrite(origin, ops));
  std::list<RowWrite> writes;
  RequestSize size;
  for (const WriteOp& op : ops) {
    StatusOr<VariablePtr> found = catalog_.Get(op.variable);
    // In this order, a variable that passes the check is the one that the sender knows.
    RETURN_IF_ERROR(catalog_.CheckUnchanged(op.variable, origin.catalog_stamp));
    if (commit_order_.ledger().IsOvertaken(origin, op.variable)) {
      std::vector<WriteOp> rest(ops.begin(), ops.end());
      std::erase_if(rest, [&](const WriteOp& each) { return each.variable == op.variable; });
      return TryWrite({origin, rest, values}, start_over);
    }
    ASSIGN_OR_RETURN(VariablePtr variable, std::move(found));
    if (table != nullptr && table != variable->table.get())
      return Aborted("variable \"{}\" was replaced during the shrink", variable->name);
    ASSIGN_OR_RETURN(MergedWrite merged,
                     MergedWrite::From(op, variable->schema(), tiers_->routes(), size, values));
    writes.emplace_back(std::move(variable), op, std::move(merged), leniency_, shrinkage);
  }
  RETURN_IF_ERROR(tiers_->WaitForRoom());
  RETURN_IF_ERROR(PrepareTogether(writes, *tiers_));

  const auto check = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
    start_over = barriers_.BlocksWrite(origin, ops);
    for (const RowWrite& write : writes) start_over |= write.variable().retired;
    return start_over ? Unavailable("other calls keep changing or saving the write's variables")
                      : OkStatus();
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
  for (const WriteOp& op : ops) AwaitEarlierWrites(op.variable);
}

void StoreState::AwaitEarlierWrites(std::string_view name) {
  const VariablePtr variable = catalog_.Find(name);
  if (!variable) return;
  uint64_t turn = 0;
  commit_order_.WithCommitsPaused([&] { turn = variable->table->TakeTurn(); });
  variable->table->PassTurn(turn);
}

std::unique_ptr<Barriers::Barrier> StoreState::HoldWrites(const Scope& scope) {
  auto hold = std::make_unique<Barriers::Barrier>(barriers_, Barriers::Kind::kHold, scope);
  // A write that has just found no barrier still has the commit lock.
  commit_order_.WithCommitsPaused([] {});
  if (scope) {
    for (const std::string& name : *scope) AwaitEarlierWrites(name);
  }
  return hold;
}

Status StoreState::CheckRoomFor(const StagedChange& staged) const {
  size_t added = 0;
  for (const auto& replacement : staged.replacements)
    added += replacement.variable && !catalog_.Find(replacement.name) ? 1 : 0;
  return added == 0 ? OkStatus() : catalog_.CheckRoomFor(added);
}

StatusOr<std::vector<VariablePtr>> StoreState::Install(const LogRecord& record,
                                                       const StagedChange& staged,
                                                       bool check_room) {
  std::vector<VariablePtr> replaced;
  const auto install = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
    for (const auto& [name, variable, keeps_table, least_counters] : staged.replacements) {
      const VariablePtr old = catalog_.Find(name);
      if (!variable || (staged.id != 0 && variable->made_by == staged.id))
        commit_order_.ledger().Overtake(staged.partial_writes, name);
      if (!variable) {
        if (old) replaced.push_back(catalog_.Remove(name));
        continue;
      }
      const Variable& counted = keeps_table && old ? *old : *variable;
      variable->SetCounters(Latest(counted.counters(), least_counters));
      variable->saves = counted.saves;
      replaced.push_back(catalog_.Put(variable));
    }
    if (staged.id == 0) return;
    ClusterRecord next = staged.cluster.value_or(cluster());
    ++next.version;
    next.last_change = staged.id;
    SetCluster(std::move(next));
    if (!staged.cluster) return;
    // A new epoch forgives whatever a server has lost.
    catalog_.Outdate();
    commit_order_.ledger().ForgetOpenWrites();
    commit_order_.ledger().ForgetWitness();
  };
  const auto check = [&] { return check_room ? CheckRoomFor(staged) : OkStatus(); };
  RETURN_IF_ERROR(
      commit_order_.Commit({record.origin, record.catalog_change, record.ops}, check, install)
          .status());
  return replaced;
}

StatusOr<StagedChange> StoreState::StageAgain(const LogRecord& record, const Files& files,
                                              const Path& root, const RowProgress& progress) {
  const auto parts = [&](const std::string& folder) {
    return PartSource::In(files, root / folder, progress);
  };
  return StageChange(*tiers_, catalog_, record.catalog_change,
                     {record.ops, parts, progress, leniency_});
}

ClusterRecord StoreState::cluster() const {
  const MutexLock lock(cluster_mutex_);
  return cluster_;
}

void StoreState::SetCluster(ClusterRecord record) {
  const MutexLock lock(cluster_mutex_);
  cluster_ = std::move(record);
}

Status StoreState::RecordGroup(const std::string& name, const std::string& json) {
  const std::string change = Json{{"group", name}, {"members", json}}.dump();
  return commit_order_
      .Commit({.catalog_change = change}, OkStatus,
              [&] { commit_order_.ledger().SetGroup(name, json); })
      .status();
}

Status StoreState::LogNote(const Json& note, std::span<const WriteOp> ops,
                           absl::FunctionRef<Status()> check) {
  return commit_order_.Commit({{}, note.dump(), ops}, check, [] {}).status();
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
  if (change.contains("note")) return LogNote(change);
  if (change.contains("moved")) return ReplayMoved(*this, change, record);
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
  ASSIGN_OR_RETURN(const StagedChange staged, StageAgain(record, files, root, progress));
  return Install(record, staged, /*check_room=*/false).status();
}

}  // namespace sparsekv
