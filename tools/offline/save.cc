// The subcommands that make a save and check one.
#include "base/sizes.h"
#include "engine/state/stopped_store.h"
#include "tools/common/progress_bar.h"
#include "tools/offline/commands.h"

namespace sparsekv {

Status SaveStore(const StoreArgument& store, const std::string& directory,
                 const SaveOptions& options) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Store> opened, store.IsSave() || store.IsFolderOfServers()
                                                            ? OpenToRead(store)
                                                            : OpenStore(store, IfMissing::kFail));
  ASSIGN_OR_RETURN(const SaveResult result, SaveWithProgress(*opened, directory, options));
  fmt::print("saved {} rows ({}) to {}\n", FormatCount(result.rows_written),
             FormatSize(result.bytes_written), directory);
  return opened->Close();
}

Status VerifyDirectory(const std::string& directory) {
  std::optional<ProgressBar> bar(std::in_place, "verifying", "MiB", 0);
  ASSIGN_OR_RETURN(const Verification result, Verify(Files(), directory, [&](uint64_t bytes) {
                     bar->Update(0, bytes / kMiB);
                   }));
  bar.reset();
  for (const Status& problem : result.problems) fmt::print(stderr, "{}\n", MessageOf(problem));
  if (!result.problems.empty())
    return DataLoss("{} of {} files in {} failed", result.problems.size(), result.files, directory);
  fmt::print("{} is sound: {} files, {}\n", directory, FormatCount(result.files),
             FormatSize(result.bytes));
  return OkStatus();
}

}  // namespace sparsekv
