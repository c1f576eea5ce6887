#include "engine/job/job_bodies.h"

#include <nlohmann/json.hpp>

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

}  // namespace

StatusOr<SaveDirectory> JobContext::Resolve(const std::string& path) const {
  ASSIGN_OR_RETURN(SaveDirectory directory, SaveDirectory::Resolve(files, save_root, path));
  if (data_directory != nullptr && data_directory->Owns(directory.path())) {
    return InvalidArgument("{} is among the store's own files", directory.path().native());
  }
  return directory;
}

Status RunJob(const JobContext& context, Job& job) {
  ASSIGN_OR_RETURN(const JobMessage* command, job.NextCommand());
  ASSIGN_OR_RETURN(const Json request, ParseJson(command->json));
  if (request.at("servers") != context.server_count) {
    return InvalidArgument("this store is one of {} servers; use a client of them all",
                           context.server_count);
  }
  const std::string kind = request.at("job");
  if (context.source && context.source->follow) return ReadOnly();
  if (kind == "save") return RunSave(context, job, request, command->path);
  if (context.source) return ReadOnly();
  if (kind == "shrink") return RunShrink(context, job, request);
  if (kind == "load") return RunLoad(context, job, request, command->path);
  if (kind == "delete_save") return RunDeleteSave(context, job, command->path);
  if (kind == "configure") return RunConfigure(context, job, request);
  return InvalidArgument("unknown job \"{}\"", kind);
}

}  // namespace sparsekv
