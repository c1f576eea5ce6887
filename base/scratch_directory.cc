#include "base/scratch_directory.h"

#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/logging.h"

namespace sparsekv {
namespace {

constexpr std::string_view kPrefix = "sparsekv-scratch-";

void RemoveAbandoned(const Files& files, const Path& parent) {
  for (const std::string& name : files.List(parent).value_or(std::vector<std::string>())) {
    struct stat status{};
    if (!name.starts_with(kPrefix) || name.size() != kPrefix.size() + Hex(0).size() ||
        lstat((parent / name).c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
        status.st_uid != geteuid())
      continue;
    if (const auto lock = FileLock::TryAcquire(parent / name); lock.ok() && *lock)
      LogIfError(files.RemoveTree(parent / name), "cannot remove abandoned scratch files");
  }
}

}  // namespace

ScratchDirectory::~ScratchDirectory() {
  LogIfError(Files().RemoveTree(path_), "cannot remove scratch files");
}

StatusOr<std::unique_ptr<ScratchDirectory>> ScratchDirectory::In(Path parent) {
  RETURN_IF_ERROR(CheckLocalPath(parent.native()));
  std::error_code error;
  parent = parent.empty() ? std::filesystem::temp_directory_path(error)
                          : std::filesystem::absolute(parent, error);
  if (error) return IoError("no place for scratch files (see TMPDIR): {}", error.message());
  const Files files;
  RETURN_IF_ERROR(files.CreateDirectories(parent));
  RemoveAbandoned(files, parent);

  // The directory gets its final name only after it is locked. Otherwise another process's
  // RemoveAbandoned could delete it.
  const Path path = parent / fmt::format("{}{}", kPrefix, Hex(RandomId()));
  const Path unlocked = path.native() + ".new";
  const auto failure = [&] {
    return IoError("{}: {}", path.native(), std::generic_category().message(errno));
  };
  if (mkdir(unlocked.c_str(), S_IRWXU) != 0) return failure();
  ASSIGN_OR_RETURN(auto lock, FileLock::TryAcquire(unlocked));
  if (rename(unlocked.c_str(), path.c_str()) != 0) return failure();
  return std::make_unique<ScratchDirectory>(path, std::move(lock));
}

}  // namespace sparsekv
