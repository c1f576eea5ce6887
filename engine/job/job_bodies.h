// One server's side of each job: save, load, configure and shrink. coordinator.cc has the client's
// side.
#pragma once

#include "engine/job/jobs.h"
#include "engine/save/save_directory.h"
#include "engine/state/data_directory.h"

namespace sparsekv {

inline Status ReadOnly() { return FailedPrecondition("the store is read-only"); }

// What a job may use of the store that it runs in.
struct JobContext {
  StoreState& state;
  DataDirectory* data_directory;  // Null in a store that is memory only.
  Files files;
  uint32_t server_index;
  uint32_t server_count;
  // If set, the paths of saves must lie under it.
  std::optional<Path> save_root;
  // Set in a read-only store.
  const std::optional<LargeScaleKV::Source>& source;
  Path scratch_parent;  // Empty for the system's temporary directory.

  // Fails for a path outside the save root, or among the data directory's own files.
  StatusOr<SaveDirectory> Resolve(const std::string& path) const;
};

// Runs the job that its first command names. Throws on bad JSON, so call it inside CatchBadJson.
Status RunJob(const JobContext& context, Job& job);

Status RunSave(const JobContext& context, Job& job, const Json& request, const std::string& path);
Status RunLoad(const JobContext& context, Job& job, const Json& request, const std::string& path);
Status RunConfigure(const JobContext& context, Job& job, const Json& request);
Status RunShrink(const JobContext& context, Job& job, const Json& request);

}  // namespace sparsekv
