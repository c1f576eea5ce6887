#include "engine/state/recovery_point.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/hash.h"
#include "engine/save/part_loader.h"
#include "engine/save/variable_snapshot.h"

namespace sparsekv {
namespace {

constexpr FileFormat kDataFormat{"sparsekv-data", 2};

Status IgnoreProgress(uint64_t /*rows*/) { return OkStatus(); }

Status RestoreVariable(const PartSource& parts, const RecoveryPoint::Entry& entry,
                       StoreState& state) {
  const SavedVariable& saved = entry.saved;
  if (!entry.spilled)
    RETURN_IF_ERROR(InVariable(saved.CheckCount(saved.layers[0].keys()), entry.name));
  const auto variable = std::make_shared<Variable>(entry.name, saved.spec, saved.stored_seed);
  // A table that has not spilled gets a new id, so that it cannot see old rows that RocksDB has yet
  // to purge.
  variable->table = state.tiers().NewTable(
      variable->record_sizes(), entry.spilled ? std::optional(entry.table) : std::nullopt,
      entry.epoch + 1);
  variable->SetCounters(saved.counters);
  variable->made_by = entry.made_by;
  if (entry.spilled) variable->table->StartSpilling();
  RETURN_IF_ERROR(LoadParts(parts, saved, {.over_disk_rows = true}, variable));
  variable->table->SetKeyCount(saved.keys());
  commit_lock.AssumeHeld();  // Nothing commits until the recovery has ended.
  std::ignore = state.catalog().Put(variable);
  return OkStatus();
}

}  // namespace

StatusOr<RecoveryPoint> ReadRecoveryPoint(const Files& files, const Path& root) {
  RecoveryPoint point;
  RETURN_IF_ERROR(ReadSealed(files, root / kRecoveryFile, kDataFormat, [&](const Json& json) {
    point = {json.at("server_index"), json.at("server_count"), json.at("number"),
             json.at("position")};
    point.version = json.at("version");
    if (json.contains("ledger")) point.ledger = json["ledger"].dump();
    if (json.contains("cluster")) point.cluster = DecodeCluster(json["cluster"]);
    for (const Json& entry : json.at("variables")) {
      point.variables.push_back({entry.at("name"), DecodeVariable(entry), entry.at("table"),
                                 entry.at("epoch"), entry.at("spilled"),
                                 FromHex(entry.value("made_by", Hex(0)))});
    }
    for (const Json& file : json.at("rocksdb")) point.rocksdb_files.push_back(DecodeFile(file));
    return OkStatus();
  }));
  return point;
}

Status CommitRecoveryPoint(const Files& files, const Path& root, const RecoveryPoint& point) {
  Json json{{"server_index", point.server_index},
            {"server_count", point.server_count},
            {"number", point.number},
            {"position", point.position},
            {"cluster", Encode(point.cluster)},
            {"variables", Json::array()},
            {"rocksdb", Json::array()}};
  if (!point.ledger.empty()) json["ledger"] = Json::parse(point.ledger);
  for (const RecoveryPoint::Entry& entry : point.variables) {
    json["variables"].push_back(Encode(entry.saved));
    json["variables"].back().update({{"name", entry.name},
                                     {"table", entry.table},
                                     {"epoch", entry.epoch},
                                     {"spilled", entry.spilled},
                                     {"made_by", Hex(entry.made_by)}});
  }
  for (const StoredFile& file : point.rocksdb_files) json["rocksdb"].push_back(Encode(file));
  return files.Replace(root / kRecoveryFile, root / kRecoveryDraftFile,
                       AsBytes(Seal(kDataFormat, std::move(json))));
}

Status WriteRecoveryPoint(const Files& files, const Path& root, StoreState& state, Log& log,
                          RecoveryPoint& point) {
  DiskTier& disk = *state.tiers().disk();
  RETURN_IF_ERROR(files.CreatePrivateDirectory(point.DirectoryIn(root)));
  ASSIGN_OR_RETURN(
      VariableSnapshot snapshot,
      VariableSnapshot::Begin(state.tiers(), Snapshot::Use::kRecoveryPoint, IgnoreProgress));
  RETURN_IF_ERROR(snapshot.PauseEviction(IgnoreProgress));
  state.commit_order().WithCommitsPaused([&] {
    for (VariablePtr& variable : state.catalog().All()) snapshot.Add(std::move(variable));
    point.position = state.commit_order().ledger().Latest().position;
    point.ledger = state.commit_order().ledger().Export().dump();
    point.cluster = state.cluster();
    log.EndSegment();
  });
  snapshot.Cut();
  if (std::ranges::any_of(snapshot.sources(), &Snapshot::Source::spilled)) {
    ASSIGN_OR_RETURN(point.rocksdb_files, disk.Checkpoint(point.RocksDbIn(root)));
  }

  PartWriter writer(files, point.DirectoryIn(root), "part");
  ASSIGN_OR_RETURN(std::vector<SavedVariable> saved,
                   snapshot.Write(writer, point.number, IgnoreProgress));
  for (size_t i = 0; i < saved.size(); ++i) {
    const Snapshot::Source& source = snapshot.sources()[i];
    point.variables.push_back({snapshot.variables()[i]->name, std::move(saved[i]),
                               source.table->id(), source.epoch, source.spilled,
                               snapshot.variables()[i]->made_by});
  }
  return OkStatus();
}

Status RestoreDiskTier(const Files& files, const Path& root, const RecoveryPoint& point,
                       const Path& live, absl::FunctionRef<Status()> open) {
  RETURN_IF_ERROR(files.RemoveTree(live));
  RETURN_IF_ERROR(files.CreatePrivateDirectory(live));
  for (const StoredFile& file : point.rocksdb_files) {
    const Path from = point.RocksDbIn(root) / file.name;
    // An .sst file never changes, so a link is safe. RocksDB checksums each block as it reads it,
    // so checking the size is enough.
    if (file.name.ends_with(".sst")) {
      RETURN_IF_ERROR(CheckSize(files, from, file));
      RETURN_IF_ERROR(files.LinkOrCopy(from, live / file.name));
    } else {
      RETURN_IF_ERROR(CheckContents(files, from, file));
      RETURN_IF_ERROR(files.Copy(from, live / file.name));
    }
  }
  Status opened = open();
  // RocksDB names its MANIFEST when it cannot parse a table file, so look for the damaged one.
  if (absl::IsDataLoss(opened)) {
    for (const StoredFile& file : point.rocksdb_files)
      RETURN_IF_ERROR(CheckContents(files, point.RocksDbIn(root) / file.name, file));
  }
  return opened;
}

Status RestoreVariables(const Files& files, const Path& root, const RecoveryPoint& point,
                        StoreState& state, const RowProgress& progress) {
  DiskTier& disk = *state.tiers().disk();
  state.tiers().SkipIdsBelow(disk.FirstUnusedId());
  std::vector<TableId> spilled;
  for (const RecoveryPoint::Entry& entry : point.variables) {
    if (!entry.spilled) continue;
    spilled.push_back(entry.table);
    state.tiers().SkipIdsBelow(entry.table + 1);
    if (point.version == 1)
      RETURN_IF_ERROR(disk.DropPurgedRowsUnder(entry.table, [&] { return progress(0); }));
  }
  // The checkpoint may also have rows of variables that were half loaded or just dropped.
  disk.PurgeAllBut(spilled);
  const PartSource parts = PartSource::In(files, point.DirectoryIn(root), progress);
  for (const RecoveryPoint::Entry& entry : point.variables)
    RETURN_IF_ERROR(RestoreVariable(parts, entry, state));
  state.SetCluster(point.cluster);
  if (point.ledger.empty()) return OkStatus();
  const Status imported = CatchBadJson([&] {
    state.commit_order().ledger().Import(Json::parse(point.ledger));
    return OkStatus();
  });
  return WithContext(imported, (root / kRecoveryFile).native());
}

}  // namespace sparsekv
