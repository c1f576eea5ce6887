#include "engine/job/job_bodies.h"

#include <nlohmann/json.hpp>

#include "engine/save/draft_save.h"

namespace sparsekv {
namespace {

// The servers share the directory, so one of them does it for all.
Status RunDeleteSave(const JobContext& context, Job& job, const std::string& path) {
  if (context.server_index == 0) {
    ASSIGN_OR_RETURN(const SaveDirectory directory, context.Resolve(path));
    RETURN_IF_ERROR(DeleteSave(directory));
  }
  job.Reply({});
  return OkStatus();
}

Activity ActivityOf(const Job& job, const Json& request, const std::string& path) {
  const std::string kind = request.at("job");
  if (job.peer().empty() || kind == "finish") return {};
  std::string what = CheckName(kind).ok() ? kind : "an unknown job";
  if (kind == "found") what = "founding of the cluster";
  if (request.contains("name")) {
    what += " of " + Quoted(request["name"].get<std::string>());
  } else if (kind == "save" || kind == "load") {
    what += " of all variables";
  }
  if (!path.empty()) what += (kind == "load" ? " from " : " in ") + Quoted(path);
  return {std::move(what),
          fmt::format("{} at {}", Quoted(request.value("client", "")), job.peer())};
}

Status Dispatch(const JobContext& context, Job& job, const Json& request, const std::string& path,
                Activity& activity) {
  if (request.at("servers") != context.server_count) {
    return InvalidArgument("this store is one of {} servers; use a client of them all",
                           context.server_count);
  }
  const std::string kind = request.at("job");
  if (context.source && context.source->follow) return ReadOnly();
  if (kind == "save") return RunSave(context, job, request, path);
  if (context.source) return ReadOnly();
  if (kind == "shrink") return RunShrink(context, job, request);
  if ((kind == "resize" || kind == "drain") && context.rules.rearrange) {
    std::exchange(activity, {}).LogStart();
    return context.rules.rearrange(context, job);
  }
  if (kind == "delete_save") return RunDeleteSave(context, job, path);
  if (kind == "finish") return RunFinish(context, job, request.at("change"), request.at("commit"));
  for (const char* change : {"create", "drop", "configure", "load", "found", "accept_loss"}) {
    if (kind == change) return RunChange(context, job, request, path, activity);
  }
  return InvalidArgument("unknown job {}", Quoted(kind));
}

}  // namespace

StatusOr<SaveDirectory> JobContext::Resolve(const std::string& path) const {
  ASSIGN_OR_RETURN(SaveDirectory directory, SaveDirectory::Resolve(files, rules.save_root, path));
  if (data_directory != nullptr && directory.s3() == nullptr &&
      data_directory->Owns(directory.path())) {
    return InvalidArgument("{} is among the store's own files", directory.path().native());
  }
  return directory;
}

Status RunJob(const JobContext& context, Job& job) {
  ASSIGN_OR_RETURN(const JobMessage* command, job.NextCommand());
  ASSIGN_OR_RETURN(const Json request, ParseJson(command->json));
  job.SetLease(std::chrono::milliseconds(request.at("lease_ms").get<uint32_t>()));
  Activity activity = ActivityOf(job, request, command->path);
  const Status outcome =
      CatchBadJson([&] { return Dispatch(context, job, request, command->path, activity); });
  activity.LogOutcome(outcome);
  return outcome;
}

Status RunFinish(const JobContext& context, Job& job, uint64_t change, bool commit) {
  ASSIGN_OR_RETURN(
      const Receipt receipt,
      context.changes.Finish(change, commit, [&](uint64_t rows) { return job.Progress(rows); }));
  job.Reply({.receipt = receipt});
  return OkStatus();
}

}  // namespace sparsekv
