#include "engine/open_source.h"

#include "base/interrupt.h"
#include "engine/state/stopped_store.h"

namespace sparsekv {
namespace {

Status CopyDataDirectory(const StoppedStore& stopped, LargeScaleKV::Options& options,
                         TierOptions tiers, Storage& storage) {
  const auto& [root, lock, point] = stopped;
  options.server_index = point.server_index;
  options.server_count = point.server_count;
  tiers.range = PartitionRange().Piece(point.server_index, point.server_count);
  RETURN_IF_ERROR(RestoreDiskTier(tiers.files, root, point, tiers.directory));
  RETURN_IF_ERROR(OpenEmptyState(tiers, storage));
  const RowProgress progress = [](uint64_t) { return CheckInterrupt(); };
  RETURN_IF_ERROR(RestoreVariables(tiers.files, root, point, storage.state(), progress));
  const auto replay = [&](Receipt place, const LogRecord& record) {
    RETURN_IF_ERROR(CheckInterrupt());
    return storage.state().Replay(place, record, tiers.files, stopped.root, progress);
  };
  return ReadLog(tiers.files, root / kLogDirectory, point.position, replay).status();
}

Status CopySave(const SaveDirectory& directory, const LargeScaleKV::Source& source,
                StoreState& state) {
  ASSIGN_OR_RETURN(const Manifest manifest, directory.Read());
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
  if (IsDataDirectory(tiers.files, directory.path())) {
    if (source.follow)
      return InvalidArgument("{} is a data directory, and only a save can be followed",
                             source.path);
    ASSIGN_OR_RETURN(const StoppedStore stopped, HoldStoppedStore(tiers.files, directory.path()));
    RETURN_IF_ERROR(CopyDataDirectory(stopped, options, tiers, storage));
    return storage;
  }
  RETURN_IF_ERROR(OpenEmptyState(tiers, storage));
  if (source.follow) {
    ASSIGN_OR_RETURN(storage.follower,
                     SaveFollower::Start(storage.state(), std::move(directory), source));
  } else {
    RETURN_IF_ERROR(CopySave(directory, source, storage.state()));
  }
  return storage;
}

}  // namespace sparsekv
