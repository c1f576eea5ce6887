// One server's side of each job. coordinator.h has the client's side.
#pragma once

#include "engine/job/jobs.h"
#include "engine/save/save_directory.h"
#include "engine/state/open_changes.h"

namespace sparsekv {

inline Status ReadOnly() { return FailedPrecondition("the store is read-only"); }

struct JobContext;

// What a server allows its clients' jobs, and adds to them.
struct JobRules {
  // If set, the paths of saves must lie under it.
  std::optional<Path> save_root;
  // If set, it is called before a load replaces variables, with the id of the loading client's
  // group of trainers, or 0. An error refuses the load. It may wait, and then calls `keep_waiting`.
  std::function<Status(uint64_t group, OpenChanges::KeepWaiting keep_waiting)> admit_load;
  // Runs the job that resizes the cluster or drains a server. It is set only under etcd.
  std::function<Status(const JobContext&, Job&)> rearrange;
};

// What a job may use of the store that it runs in.
struct JobContext {
  StoreState& state;
  OpenChanges& changes;
  DataDirectory* data_directory;  // Null in a store that is memory only.
  Files files;
  uint32_t server_index;
  uint32_t server_count;
  const JobRules& rules;
  // Set in a read-only store.
  const std::optional<LargeScaleKV::Source>& source;
  Path scratch_parent;  // Empty for the system's temporary directory.

  // Fails for a path outside the save root, or among the data directory's own files.
  StatusOr<SaveDirectory> Resolve(const std::string& path) const;
};

// Runs the job that its first command names, and logs how it ended. Throws on bad JSON, so call it
// inside CatchBadJson.
Status RunJob(const JobContext& context, Job& job);

Status RunSave(const JobContext& context, Job& job, const Json& request, const std::string& path);
// It takes `activity` if the change's outcome is to be logged later, by whoever finishes it.
Status RunChange(const JobContext& context, Job& job, const Json& request, const std::string& path,
                 Activity& activity);
Status RunShrink(const JobContext& context, Job& job, const Json& request);
// Commits or undoes the promised change, and replies.
Status RunFinish(const JobContext& context, Job& job, uint64_t change, bool commit);

}  // namespace sparsekv
