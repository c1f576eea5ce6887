// Commits a save on a disk, by renaming its manifest under a lock on the directory. The draft keeps
// its marker locked, so a later save that finds an unlocked marker knows that it was abandoned.
#include <set>
#include <sstream>
#include <thread>

#include "base/logging.h"
#include "base/threads.h"
#include "engine/save/draft_save.h"
#include "engine/save/save_names.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxMarkerBytes = 256 * kMiB;

// Waits for the directory's lock. A save holds it briefly, to begin, commit or clean up, and not
// while parts are written.
StatusOr<std::unique_ptr<FileLock>> LockDirectory(const Path& path) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (std::chrono::steady_clock::now() < deadline) {
    ASSIGN_OR_RETURN(auto lock, FileLock::TryAcquire(path));
    if (lock) return lock;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return Aborted("{} stayed locked by another save for {} s", path.native(), kLongestWait.count());
}

// Deletes the files that the save `id` wrote or meant to replace, except those that the manifest
// names, and then the save's marker. This is correct whether or not the save was committed.
Status Sweep(const SaveDirectory& directory, uint64_t id) {
  const Files& files = directory.files();
  // Sync first. Otherwise a power loss could bring back an older manifest whose files we deleted.
  RETURN_IF_ERROR(files.SyncDirectory(directory.path()));
  ASSIGN_OR_RETURN(const Manifest manifest, directory.ReadOrEmpty());
  std::set<std::string> needed;
  for (const StoredFile& file : manifest.Contents()) needed.insert(file.name);

  const Path marker = directory.path() / MarkerName(id);
  ASSIGN_OR_RETURN(const std::string listed, files.ReadAll(marker, kMaxMarkerBytes));
  std::set<std::string> replaced;
  std::istringstream lines(listed);
  for (std::string line; std::getline(lines, line);) replaced.insert(line);

  const auto remove_unneeded = [&]() -> Status {
    ASSIGN_OR_RETURN(const auto names, files.List(directory.path()));
    for (const std::string& name : names) {
      // A save that was downloaded from S3 has numbered manifests too.
      const bool is_outdated =
          ManifestNumberIn(name) != 0 && manifest.number == 0 && !replaced.empty();
      const bool is_swept = WrittenBy(replaced.contains(name) ? IdIn(name) : id, name);
      if (!is_outdated && (!is_swept || needed.contains(name))) continue;
      // A file that is already gone is no error: the server that wrote it may have deleted it.
      Status removed = files.Remove(directory.path() / name);
      if (!removed.ok() && files.Exists(directory.path() / name).value_or(true)) return removed;
    }
    return OkStatus();
  };
  RETURN_IF_ERROR(remove_unneeded());
  RETURN_IF_ERROR(files.Remove(marker));
  // Go round again: another server may have finished its parts after the first pass, seen the
  // marker, and so kept them.
  return remove_unneeded();
}

// Removes the files of saves that have no marker and that the manifest does not mention. A server
// that is killed during a failed save can leave such parts.
Status RemoveStrayParts(const SaveDirectory& directory, const Manifest& manifest,
                        const std::vector<std::string>& names) {
  // With no manifest, the parts may be all that is left of a save that someone wants to recover.
  if (manifest.variables.empty()) return OkStatus();
  std::set<uint64_t> ids_in_use;
  for (const StoredFile& file : manifest.Contents()) ids_in_use.insert(IdIn(file.name));
  for (const std::string& name : names) {
    if (IsMarker(name)) ids_in_use.insert(IdIn(name));
  }
  for (const std::string& name : names) {
    if (WrittenBy(IdIn(name), name) && !ids_in_use.contains(IdIn(name)))
      RETURN_IF_ERROR(directory.files().RemoveTree(directory.path() / name));
  }
  return OkStatus();
}

class DraftOnDisk final : public DraftSave {
 public:
  DraftOnDisk(SaveDirectory directory, uint64_t id) : DraftSave(std::move(directory), id) {}

  ~DraftOnDisk() override {
    if (!marker_) return;
    const auto lock = LockDirectory(path_);
    LogIfError(lock.ok() ? Sweep(directory(), id()) : lock.status(), kSweepFailure);
  }

 private:
  Status Start() override {
    RETURN_IF_ERROR(files_.CreateDirectories(path_));
    ASSIGN_OR_RETURN(const auto lock, LockDirectory(path_));
    const StatusOr<Manifest> manifest = directory().ReadOrEmpty();
    RETURN_IF_ERROR(
        WithContext(manifest.status(), "will not save over a manifest that cannot be read"));
    ASSIGN_OR_RETURN(const auto names, files_.List(path_));
    for (const std::string& name : names) {
      if (IdIn(name) == id()) return Aborted("the server restarted during the save");
      if (!IsMarker(name)) continue;
      const auto abandoned = FileLock::TryAcquire(path_ / name);
      if (abandoned.ok() && *abandoned) LogIfError(Sweep(directory(), IdIn(name)), kSweepFailure);
    }
    LogIfError(RemoveStrayParts(directory(), *manifest, names), kSweepFailure);
    RETURN_IF_ERROR(files_.Create(path_ / MarkerName(id())).status());
    ASSIGN_OR_RETURN(marker_, FileLock::TryAcquire(path_ / MarkerName(id())));
    return OkStatus();
  }

  Status Replace(std::span<const StoredFile> added, Edit edit) override {
    for (const StoredFile& file : added)
      RETURN_IF_ERROR(CheckSize(files_, path_ / file.name, file));
    ASSIGN_OR_RETURN(const auto lock, LockDirectory(path_));
    ASSIGN_OR_RETURN(const Manifest old, directory().ReadOrEmpty());
    ASSIGN_OR_RETURN(const std::optional<Manifest> next, edit(old));
    RETURN_IF_ERROR(MarkReplaced(old));
    if (!next) return files_.Remove(path_ / kManifestFile);
    return files_.Replace(path_ / kManifestFile, path_ / ScratchManifestName(id()),
                          AsBytes(SealManifest(*next)));
  }

  // Lists the old save's files in the marker, so that they are deleted even after a crash.
  Status MarkReplaced(const Manifest& old) {
    std::string replaced;
    for (const StoredFile& file : old.Contents()) replaced += file.name + "\n";
    RETURN_IF_ERROR(files_.WriteAll(path_ / MarkerName(id()), AsBytes(replaced)));
    return files_.SyncDirectory(path_);
  }

  const Files& files_ = directory().files();
  const Path& path_ = directory().path();
  std::unique_ptr<FileLock> marker_;
};

}  // namespace

std::unique_ptr<DraftSave> NewDraftOnDisk(const SaveDirectory& directory, uint64_t id) {
  return std::make_unique<DraftOnDisk>(directory, id);
}

}  // namespace sparsekv
