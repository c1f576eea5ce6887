// What one server does for a save, a load, a change of spec and a shrink. coordinator.cc has the
// other side.
#pragma once

#include "engine/job/jobs.h"
#include "engine/save/save_directory.h"
#include "engine/state/data_directory.h"

namespace sparsekv {

inline Status ReadOnly() { return FailedPrecondition("the store is read-only"); }

struct JobContext {
  StoreState& state;
  DataDirectory* data_directory;  // Null in a store that is memory only.
  Files files;
  uint32_t server_index;
  uint32_t server_count;
  std::optional<Path> save_root;
  const std::optional<LargeScaleKV::Source>& source;
  Path scratch_parent;  // Empty for the system's temporary directory.

  StatusOr<SaveDirectory> Resolve(const std::string& path) const;
};

// Runs the job that the first command names. May throw what CatchBadJson catches.
Status RunJob(const JobContext& context, Job& job);

Status RunSave(const JobContext& context, Job& job, const Json& request, const std::string& path);
Status RunLoad(const JobContext& context, Job& job, const Json& request, const std::string& path);
Status RunConfigure(const JobContext& context, Job& job, const Json& request);
Status RunShrink(const JobContext& context, Job& job, const Json& request);

}  // namespace sparsekv
