// Loading and configuring both build new variables beside the old, and swap them in at the end.
#include <absl/cleanup/cleanup.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "accessor/dense.h"
#include "engine/job_bodies.h"
#include "engine/part_loader.h"
#include "engine/row_read.h"
#include "engine/row_write.h"

namespace sparsekv {
namespace {

// Step 1: runs `change` when told that every server is ready.
Status CommitOnCommand(Core& core, Job& job, absl::FunctionRef<Status()> change) {
  RETURN_IF_ERROR(job.NextCommand().status());
  RETURN_IF_ERROR(change());
  ASSIGN_OR_RETURN(const Receipt receipt, core.journal().Acknowledge(/*sync=*/true));
  job.Reply({.receipt = receipt});
  return OkStatus();
}

Status StageAndInstall(const JobContext& context, Job& job, std::span<const VariablePtr> built,
                       JobMessage ready, const Variable* frozen) {
  Catalog& catalog = context.core.catalog();
  for (const VariablePtr& variable : built) catalog.Stage(variable);
  const absl::Cleanup unstage = [&] {
    for (const VariablePtr& variable : built) catalog.Unstage(variable);
  };
  if (context.data_directory != nullptr) RETURN_IF_ERROR(context.data_directory->PersistStaged());
  job.Reply(std::move(ready));
  return CommitOnCommand(context.core, job, [&] {
    const bool replaces = std::ranges::any_of(built, [&](const VariablePtr& variable) {
      return catalog.Find(variable->name) != nullptr;
    });
    RETURN_IF_ERROR(context.core.Install(built, frozen));
    if (replaces && context.data_directory != nullptr)
      context.data_directory->RequestRecoveryPoint();
    return OkStatus();
  });
}

Status CheckSameShape(const VariableSpec& wanted, const VariableSpec& given) {
  if (wanted.dim == given.dim && wanted.shape == given.shape) return OkStatus();
  return InvalidArgument("the spec {} has another width or shape than {}", ToJson(given),
                         ToJson(wanted));
}

StatusOr<VariablePtr> Build(Core& core, Job& job, const SaveDirectory& directory,
                            const std::string& name, const SavedVariables::value_type& source,
                            bool weights_only) {
  const SavedVariable& saved = source.second;
  const VariablePtr present = weights_only ? core.catalog().Find(name) : nullptr;
  if (present)
    RETURN_IF_ERROR(InVariable(CheckSameShape(present->accessor.spec(), saved.spec), name));
  VariablePtr variable = present ? NewVariable(core.tiers(), name, present->accessor.spec(),
                                               present->accessor.stored_seed())
                                 : NewVariable(core.tiers(), name, saved.spec, saved.stored_seed);
  variable->steps = weights_only ? 0 : saved.steps;

  const auto locate = [&](const std::string& file) { return directory.Locate(file); };
  const auto progress = [&](uint64_t rows) { return job.Progress(rows); };
  const Key offset = saved.spec.shape ? FirstBlockKey(name) - FirstBlockKey(source.first) : 0;
  RETURN_IF_ERROR(
      LoadParts({directory.files(), locate, progress}, saved, {weights_only, offset}, variable));
  return variable;
}

StatusOr<std::string> ReadAttachment(const SaveDirectory& directory, const StoredFile& file) {
  ASSIGN_OR_RETURN(const Path path, directory.Locate(file.name));
  RETURN_IF_ERROR(CheckSize(directory.files(), path, file));
  ASSIGN_OR_RETURN(std::string bytes, directory.files().ReadAll(path, kMaxAttachmentBytes));
  RETURN_IF_ERROR(CheckChecksum(path, file, HashBytes(AsBytes(bytes))));
  return bytes;
}

Status CopyWeights(const Variable& from, const VariablePtr& to, Job& job) {
  const std::string weights(kWeights);
  for (ScanCursor cursor; !cursor.done;) {
    ASSIGN_OR_RETURN(const ScanBatch batch, ScanRows(from, {&weights, 1}, cursor));
    RETURN_IF_ERROR(WriteUnlogged(
        to, {WriteKind::kAssign, to->name, batch.keys, {{kWeights, batch.columns[0]}}},
        MergedWrite::Values::kAny));
    RETURN_IF_ERROR(job.Progress(batch.keys.size()));
  }
  return OkStatus();
}

}  // namespace

Status RunLoad(const JobContext& context, Job& job, const Json& request, const std::string& path) {
  ASSIGN_OR_RETURN(const SaveDirectory directory, context.Resolve(path));
  ASSIGN_OR_RETURN(Manifest manifest, directory.Read());
  JobMessage ready;
  if (request.contains("name")) {
    RETURN_IF_ERROR(CheckName(request["name"].get<std::string>()));
    const std::string source = request.at("source");
    if (!manifest.variables.contains(source)) {
      return NotFound("the save at {} has no variable \"{}\"; it has: {}",
                      directory.path().native(), source, ListNames(manifest.variables));
    }
    std::erase_if(manifest.variables, [&](const auto& entry) { return entry.first != source; });
  } else if (manifest.attachment && context.server_index == 0) {
    ASSIGN_OR_RETURN(ready.attachment, ReadAttachment(directory, *manifest.attachment));
  }

  std::vector<VariablePtr> built;
  Json report = Json::object();
  for (const auto& source : manifest.variables) {
    const std::string name = request.value("name", source.first);
    ASSIGN_OR_RETURN(built.emplace_back(),
                     Build(context.core, job, directory, name, source, request.at("weights_only")));
    report[name] = {{"layer", Hex(source.second.layers.back().id)},
                    {"saved_rows", source.second.rows},
                    {"rows", built.back()->table->stats().rows}};
  }
  ready.json = report.dump();
  return StageAndInstall(context, job, built, std::move(ready), nullptr);
}

Status RunConfigure(const JobContext& context, Job& job, const Json& request) {
  Core& core = context.core;
  ASSIGN_OR_RETURN(const VariablePtr old,
                   core.catalog().Get(request.at("name").get<std::string>()));
  ASSIGN_OR_RETURN(const VariableSpec spec, SpecFromJson(request.at("spec").dump()));
  RETURN_IF_ERROR(InVariable(CheckSameShape(old->accessor.spec(), spec), old->name));
  if (spec.optimizer.index() == old->accessor.spec().optimizer.index()) {
    job.Reply({});
    return CommitOnCommand(core, job, [&] { return core.Respecify(old, spec); });
  }

  RETURN_IF_ERROR(core.Freeze(old));
  const absl::Cleanup thaw = [&] { core.catalog().Thaw(*old); };
  const VariablePtr rewritten =
      NewVariable(core.tiers(), old->name, spec, old->accessor.stored_seed());
  RETURN_IF_ERROR(CopyWeights(*old, rewritten, job));
  return StageAndInstall(context, job, {&rewritten, 1}, {}, old.get());
}

}  // namespace sparsekv
