// The load and configure jobs. Both build new variables beside the old ones, and swap them in
// during the last phase.
#include <absl/cleanup/cleanup.h>
#include <nlohmann/json.hpp>

#include "accessor/dense.h"
#include "accessor/row_converter.h"
#include "base/scratch_directory.h"
#include "engine/job/job_bodies.h"
#include "engine/save/rebuild.h"

namespace sparsekv {
namespace {

// The last phase. Waits for the coordinator to say that every server is ready, then runs `change`
// and syncs the log.
Status CommitOnCommand(StoreState& state, Job& job, absl::FunctionRef<Status()> change) {
  RETURN_IF_ERROR(job.NextCommand().status());
  RETURN_IF_ERROR(change());
  ASSIGN_OR_RETURN(const Receipt receipt, state.commit_order().Acknowledge(/*sync=*/true));
  job.Reply({.receipt = receipt});
  return OkStatus();
}

Status CheckSameShape(const VariableSpec& wanted, const VariableSpec& given) {
  if (wanted.dim == given.dim && wanted.shape == given.shape) return OkStatus();
  return InvalidArgument("the spec {} has another width or shape than {}", ToJson(given),
                         ToJson(wanted));
}

// Decides how the saved variable `source` becomes the variable `name`.
StatusOr<LoadPlan> Plan(const Catalog& catalog, const std::string& name,
                        const SavedVariables::value_type& source, bool weights_only) {
  const SavedVariable& saved = source.second;
  // A dense variable's keys depend on its name, so loading it under another name shifts them.
  const Key offset = saved.spec.shape ? FirstBlockKey(name) - FirstBlockKey(source.first) : 0;
  LoadPlan plan = LoadPlan::Whole(name, saved);
  plan.how = {weights_only, offset};
  if (weights_only) plan.counters = saved.counters.OnlyClock();
  if (const VariablePtr present = weights_only ? catalog.Find(name) : nullptr) {
    RETURN_IF_ERROR(InVariable(CheckSameShape(present->accessor.spec(), saved.spec), name));
    plan.spec = present->accessor.spec();
    plan.stored_seed = present->accessor.stored_seed();
    plan.counters = present->counters().OnlyClock();
  }
  return plan;
}

// Writes the files that Coordinator::JobSession::Upload sends into the directory `path`.
StatusOr<SaveDirectory> ReceiveSave(Job& job, const Path& path) {
  ASSIGN_OR_RETURN(const auto directory, SaveDirectory::Resolve(Files(), std::nullopt, path));
  const auto receive = [&](std::string_view name) -> Status {
    job.Reply({});
    ASSIGN_OR_RETURN(const JobMessage* command, job.NextCommand());
    if (!command->attachment) return InvalidArgument("the upload lacks {}", name);
    ASSIGN_OR_RETURN(const auto file, directory.files().Create(path / name));
    return file->Append(AsBytes(*command->attachment));
  };
  RETURN_IF_ERROR(receive(kManifestFile));
  ASSIGN_OR_RETURN(const Manifest manifest, directory.Read());
  for (const StoredFile& file : manifest.Contents()) RETURN_IF_ERROR(receive(file.name));
  job.Reply({});
  RETURN_IF_ERROR(job.NextCommand().status());
  return directory;
}

}  // namespace

Status RunLoad(const JobContext& context, Job& job, const Json& request, const std::string& path) {
  std::unique_ptr<ScratchDirectory> uploaded;
  if (request.contains("upload")) {
    ASSIGN_OR_RETURN(uploaded, ScratchDirectory::In(context.scratch_parent));
  }
  ASSIGN_OR_RETURN(const SaveDirectory directory,
                   uploaded ? ReceiveSave(job, uploaded->path()) : context.Resolve(path));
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
    ASSIGN_OR_RETURN(ready.attachment, directory.ReadFile(*manifest.attachment));
  }

  StoreState& state = context.state;
  DataDirectory* data = context.data_directory;
  const std::unique_ptr<ReplayParts> replay_parts =
      data != nullptr ? data->NewReplayParts() : nullptr;
  const PartSource parts{directory.files(),
                         [&](const std::string& file) { return directory.Locate(file); },
                         [&](uint64_t rows) { return job.Progress(rows); }, replay_parts.get()};
  LoggedLoad load{replay_parts ? replay_parts->name() : ""};
  std::vector<VariablePtr> built;
  Json report = Json::object();
  for (const auto& source : manifest.variables) {
    const std::string name = request.value("name", source.first);
    ASSIGN_OR_RETURN(load.plans.emplace_back(),
                     Plan(state.catalog(), name, source, request.at("weights_only")));
    ASSIGN_OR_RETURN(built.emplace_back(), BuildFromParts(state.tiers(), parts, load.plans.back()));
    report[name] = {{"layer", Hex(source.second.layers.back().id)},
                    {"rows", built.back()->table->stats().keys.rows}};
    if (source.second.rows_exact) report[name]["saved_rows"] = source.second.rows;
  }
  if (replay_parts) RETURN_IF_ERROR(replay_parts->Finish());
  ready.json = report.dump();
  job.Reply(std::move(ready));
  return CommitOnCommand(state, job, [&] {
    Status status = state.InstallLoaded(built, load);
    // Keep the parts even after an error: the log record may have reached the disk all the same,
    // and then replay needs them.
    if (replay_parts) data->RemoveAfterNextPoint(*replay_parts);
    if (data != nullptr) data->RequestRecoveryPoint();
    return status;
  });
}

Status RunConfigure(const JobContext& context, Job& job, const Json& request) {
  StoreState& state = context.state;
  ASSIGN_OR_RETURN(const VariablePtr old,
                   state.catalog().Get(request.at("name").get<std::string>()));
  ASSIGN_OR_RETURN(const VariableSpec spec, SpecFromJson(request.at("spec").dump()));
  RETURN_IF_ERROR(InVariable(CheckSameShape(old->accessor.spec(), spec), old->name));
  if (KeepsRows(old->accessor.spec(), spec)) {
    job.Reply({});
    return CommitOnCommand(state, job, [&] { return state.Respecify(old, spec); });
  }

  RETURN_IF_ERROR(state.Freeze(old));
  const absl::Cleanup thaw = [&] { state.catalog().Thaw(*old); };
  ASSIGN_OR_RETURN(const VariablePtr rewritten,
                   BuildFromRows(*old, spec, [&](uint64_t rows) { return job.Progress(rows); }));
  job.Reply({});
  return CommitOnCommand(state, job, [&] {
    RETURN_IF_ERROR(state.InstallRewritten(rewritten, *old));
    if (context.data_directory != nullptr) context.data_directory->RequestRecoveryPoint();
    return OkStatus();
  });
}

}  // namespace sparsekv
