#include "engine/open_source.h"

#include <algorithm>

#include "base/interrupt.h"
#include "engine/state/stopped_store.h"
#include "engine/variable/bulk_rows.h"
#include "table/snapshot.h"

namespace sparsekv {
namespace {

Status CopyDataDirectory(const StoppedStore& stopped, TierOptions tiers, Storage& storage) {
  const auto& [root, lock, point] = stopped;
  tiers.range = PartitionRange().Piece(point.server_index, point.server_count);
  RETURN_IF_ERROR(RestoreDiskTier(tiers.files, root, point, tiers.directory,
                                  [&] { return OpenEmptyState(tiers, storage); }));
  const RowProgress progress = [](uint64_t) { return CheckInterrupt(); };
  RETURN_IF_ERROR(RestoreVariables(tiers.files, root, point, storage.state(), progress));
  const auto replay = [&](Receipt place, const LogRecord& record) {
    RETURN_IF_ERROR(CheckInterrupt());
    return storage.state().Replay(place, record, tiers.files, stopped.root, progress);
  };
  return ReadLog(tiers.files, root / kLogDirectory, point.position, replay).status();
}

// Copies one server's rows of a variable, and takes the later of each counter.
Status AddShare(const Variable& share, Variable& whole) {
  whole.SetCounters(Latest(whole.counters(), share.counters()));
  KeyCount found;
  for (ScanCursor cursor; !cursor.done;) {
    RETURN_IF_ERROR(CheckInterrupt());
    ASSIGN_OR_RETURN(const Records rows, NextRows(*share.table, cursor));
    for (size_t i = 0; i < rows.size(); ++i) found.Add(rows[i].row_kind(), 1);
    RETURN_IF_ERROR(PutRows(*whole.table, KeysOf(rows), [&](size_t i, std::byte* payload) {
      std::memcpy(payload, rows[i].payload(), share.accessor.layout().payload_bytes);
      return rows[i].row_kind();
    }));
  }
  return InVariable(CheckRowCount(found, share.table->stats().keys), share.name);
}

// Brings the copy of a server up to server 0's record. The server may have stopped after server 0
// decided a change, and before it heard of that.
Status CatchUp(const StoppedStore& server, const StoppedStore& first, const ClusterRecord& decided,
               const Files& files, StoreState& copy) {
  ASSIGN_OR_RETURN(const auto prepared, ReadPreparedChanges(files, server.root));
  const auto missed = std::ranges::find(prepared, decided.last_change, &PreparedChange::id);
  if (missed != prepared.end() && copy.cluster().version < decided.version) {
    ASSIGN_OR_RETURN(const LogRecord record, missed->Decode());
    ASSIGN_OR_RETURN(
        const StagedChange staged,
        copy.StageAgain(record, files, server.root, [](uint64_t) { return CheckInterrupt(); }));
    RETURN_IF_ERROR(copy.Install(record, staged, /*check_room=*/false).status());
  }
  if (copy.cluster().HasSameHistory(decided)) return OkStatus();
  return DataLoss("{} and {} are from different {}, and so are not one store", first.root.native(),
                  server.root.native(), copy.cluster().id == decided.id ? "times" : "clusters");
}

// Opens each server's directory in turn, and gathers their rows in `state`.
Status CopyServers(const std::vector<StoppedStore>& servers, TierOptions tiers, StoreState& state) {
  ClusterRecord decided;
  const Path scratch = tiers.directory.parent_path();
  tiers.memory_bytes = std::max(tiers.memory_bytes / 8, LargeScaleKV::kMinMemoryBytes);
  for (const StoppedStore& server : servers) {
    Storage part;
    ASSIGN_OR_RETURN(part.scratch, ScratchDirectory::In(scratch));
    tiers.directory = part.scratch->path() / "rows";
    RETURN_IF_ERROR(CopyDataDirectory(server, tiers, part));
    if (&server == servers.data()) decided = part.state().cluster();
    RETURN_IF_ERROR(CatchUp(server, servers[0], decided, tiers.files, part.state()));
    const std::vector<VariablePtr> shares = part.state().catalog().All();
    for (size_t i = 0; &server == servers.data() && i < shares.size(); ++i) {
      const Accessor& accessor = shares[i]->accessor;
      commit_lock.AssumeHeld();  // No other thread has the store yet.
      std::ignore = state.catalog().Put(
          NewVariable(state.tiers(), shares[i]->name, accessor.spec(), accessor.stored_seed()));
    }
    const std::vector<VariablePtr> wholes = state.catalog().All();
    const auto alike = [](const VariablePtr& a, const VariablePtr& b) {
      return a->name == b->name && a->accessor.spec() == b->accessor.spec() &&
             a->accessor.stored_seed() == b->accessor.stored_seed();
    };
    if (!std::ranges::equal(shares, wholes, alike)) {
      return DataLoss("{} and {} have different variables, and so are not one store",
                      servers[0].root.native(), server.root.native());
    }
    for (size_t i = 0; i < shares.size(); ++i) RETURN_IF_ERROR(AddShare(*shares[i], *wholes[i]));
  }
  return OkStatus();
}

Status CopySave(const SaveDirectory& directory, const LargeScaleKV::Source& source,
                Storage& storage) {
  StoreState& state = storage.state();
  ASSIGN_OR_RETURN(const Manifest manifest, directory.Read());
  storage.shown = [directory, id = manifest.Id(),
                   file = manifest.attachment](bool with_attachment) -> StatusOr<ShownSave> {
    if (!with_attachment || !file) return ShownSave{id};
    ASSIGN_OR_RETURN(std::string attachment, directory.ReadFile(*file));
    return ShownSave{id, std::move(attachment)};
  };
  if (!source.variable.empty() && !manifest.variables.contains(source.variable))
    return NoSuchVariable(source.variable, manifest.variables);
  uint64_t done = 0;
  const PartSource parts{directory.files(),
                         [&](const std::string& file) { return directory.Locate(file); },
                         [&](uint64_t rows) {
                           done += rows;
                           if (!source.progress || source.progress(done)) return CheckInterrupt();
                           return absl::CancelledError("cancelled by the caller");
                         }};
  for (const auto& [name, saved] : manifest.variables) {
    if (!source.variable.empty() && name != source.variable) continue;
    ASSIGN_OR_RETURN(const VariablePtr variable,
                     BuildFromParts(state.tiers(), parts, LoadPlan::Whole(name, saved)));
    commit_lock.AssumeHeld();  // No other thread has the store yet.
    std::ignore = state.catalog().Put(variable);
  }
  return OkStatus();
}

}  // namespace

Status OpenEmptyState(const TierOptions& options, Storage& storage) {
  ASSIGN_OR_RETURN(auto tiers, Tiers::Open(options));
  storage.own_state = std::make_unique<StoreState>(std::move(tiers));
  return OkStatus();
}

StatusOr<Storage> CopySource(LargeScaleKV::Options& options, TierOptions tiers) {
  const LargeScaleKV::Source source = options.source.value_or(LargeScaleKV::Source());
  ASSIGN_OR_RETURN(SaveDirectory directory,
                   SaveDirectory::Resolve(tiers.files, std::nullopt, source.path));
  Storage storage;
  ASSIGN_OR_RETURN(storage.scratch, ScratchDirectory::In(options.dir));
  tiers.directory = storage.scratch->path() / "rows";
  const bool of_servers = IsFolderOfServers(tiers.files, directory.path());
  const bool is_data = IsDataDirectory(tiers.files, directory.path());
  if (source.follow && is_data)
    return InvalidArgument("{} is a data directory, and only a save can be followed", source.path);
  if (is_data) {
    ASSIGN_OR_RETURN(const StoppedStore stopped, HoldStoppedStore(tiers.files, directory.path()));
    options.server_index = stopped.point.server_index;
    options.server_count = stopped.point.server_count;
    if (options.server_count > 1 && !source.partial) {
      return InvalidArgument(
          "{} has only the rows of server {} of {}. For the whole store, give the folder that has "
          "server-0, server-1 and so on. For this part alone, give partial (--partial)",
          source.path, options.server_index, options.server_count);
    }
    RETURN_IF_ERROR(CopyDataDirectory(stopped, tiers, storage));
    return storage;
  }
  if (of_servers && !source.follow) {
    ASSIGN_OR_RETURN(const auto servers, HoldStoppedServers(tiers.files, directory.path()));
    options.server_index = 0;
    options.server_count = 1;
    tiers.range = {};
    RETURN_IF_ERROR(OpenEmptyState(tiers, storage));
    RETURN_IF_ERROR(CopyServers(servers, tiers, storage.state()));
    return storage;
  }
  RETURN_IF_ERROR(OpenEmptyState(tiers, storage));
  if (source.follow) {
    ASSIGN_OR_RETURN(storage.follower,
                     SaveFollower::Start(storage.state(), std::move(directory), source));
  } else {
    RETURN_IF_ERROR(CopySave(directory, source, storage));
  }
  return storage;
}

}  // namespace sparsekv
