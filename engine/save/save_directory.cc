#include "engine/save/save_directory.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <sstream>
#include <thread>

#include "base/hash.h"
#include "base/logging.h"
#include "base/sizes.h"
#include "base/threads.h"
#include "sparsekv/operations.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxMarkerBytes = 256 * kMiB;
constexpr std::string_view kMarkerPrefix = "pending-";
constexpr std::string_view kSweepFailure = "files of an earlier save stay until the next save";

std::string MarkerName(uint64_t id) { return fmt::format("{}{}.txt", kMarkerPrefix, Hex(id)); }
std::string AttachmentName(uint64_t id) { return fmt::format("attachment-{}.bin", Hex(id)); }
std::string ScratchName(uint64_t id) { return fmt::format("manifest-{}.tmp", Hex(id)); }

// Whether `name` is a part, attachment or temporary manifest of the save `id`.
bool WrittenBy(uint64_t id, std::string_view name) {
  const std::string prefix = fmt::format("part-{}-", Hex(id));
  const std::string_view suffix = ".safetensors";
  if (!name.starts_with(prefix)) return name == AttachmentName(id) || name == ScratchName(id);
  name.remove_prefix(prefix.size());
  return name.substr(std::min(name.find_first_not_of("0123456789-"), name.size())) == suffix;
}

// The id in a name like "word-ID...", or 0.
uint64_t IdIn(std::string_view name) {
  const std::string_view digits = name.substr(std::min(name.find('-'), name.size() - 1) + 1, 16);
  uint64_t id = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), id, 16);
  return id;
}

StatusOr<Path> Canonical(const Path& path) {
  std::error_code error;
  Path result = std::filesystem::absolute(path, error);
  // weakly_canonical resolves links only in the leading part of the path that exists. Removing
  // "missing/.." can make more of it exist, so it takes a second pass.
  for (int pass = 0; pass < 2 && !error; ++pass)
    result = std::filesystem::weakly_canonical(result, error);
  if (error) return IoError("{}: {}", path.native(), error.message());
  return result.has_filename() ? result : result.parent_path();
}

bool IsWithin(const Path& path, const Path& root) {
  return std::mismatch(root.begin(), root.end(), path.begin(), path.end()).first == root.end();
}

StatusOr<Path> Confine(const Path& path, const std::optional<Path>& root) {
  ASSIGN_OR_RETURN(Path real, Canonical(path));
  if (!root || IsWithin(real, *root)) return real;
  return PermissionDenied("{} is outside the server's save root, {} (see --save-root)",
                          path.native(), root->native());
}

// Whether a file that another machine may have written exists. NFS remembers "not found" for up to
// a minute, unless the parent directory is opened.
StatusOr<bool> ExistsByNow(const Files& files, const Path& path) {
  ASSIGN_OR_RETURN(const bool exists, files.Exists(path));
  if (exists || path == path.parent_path()) return exists;
  ASSIGN_OR_RETURN(const bool has_parent, ExistsByNow(files, path.parent_path()));
  // A directory that cannot be listed keeps its old answer.
  if (!has_parent || !files.List(path.parent_path()).ok()) return false;
  return files.Exists(path);
}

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
      if (!WrittenBy(replaced.contains(name) ? IdIn(name) : id, name) || needed.contains(name))
        continue;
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
    if (name == MarkerName(IdIn(name))) ids_in_use.insert(IdIn(name));
  }
  for (const std::string& name : names) {
    if (WrittenBy(IdIn(name), name) && !ids_in_use.contains(IdIn(name)))
      RETURN_IF_ERROR(directory.files().RemoveTree(directory.path() / name));
  }
  return OkStatus();
}

// Refuses to replace a save that has rows with one that has none. Otherwise a store that restarted
// empty could destroy the only checkpoint. Dense rows alone do not count as having rows, since
// trainers create their dense variables again at startup.
Status CheckNotEmptying(const DraftSave::Contents& contents, const Manifest& old,
                        const Path& path) {
  struct Rows {
    uint64_t all = 0;
    uint64_t sparse = 0;
    void Add(const SavedVariable& variable) {
      all += variable.rows;
      sparse += variable.spec.shape ? 0 : variable.rows;
    }
  };
  Rows saved;
  Rows replaced;
  for (const auto& [name, variable] : contents.variables) saved.Add(variable);
  for (const auto& [name, variable] : old.variables) {
    const bool saved_again = contents.variables.contains(name);
    // An increment builds on this store's own last save, so any missing rows were really erased.
    // `bases` also lists saved variables that the store lacks, and those are not increments.
    if (saved_again && contents.bases.contains(name)) continue;
    if (saved_again || contents.replaces_all) replaced.Add(variable);
  }
  if ((saved.all != 0 || replaced.all == 0) && (saved.sparse != 0 || replaced.sparse == 0))
    return OkStatus();
  return FailedPrecondition(
      "the store has no rows to save{}, and would replace {} in {}. If it has restarted, load that "
      "save; otherwise delete it, or save to another directory",
      saved.all == 0 ? "" : " but those of dense variables", FormatCount(replaced.all),
      path.native());
}

// Puts the old save's layers in front of each increment.
Status AddLayers(DraftSave::Contents& contents, const Manifest& old) {
  for (const auto& [name, base] : contents.bases) {
    if (!contents.variables.contains(name)) continue;
    const auto saved = old.variables.find(name);
    if (saved == old.variables.end() || saved->second.layers.back().id != base) {
      return Aborted("another save replaced \"{}\" while this increment was written; save again",
                     name);
    }
    std::vector<Layer>& layers = contents.variables.at(name).layers;
    layers.insert(layers.begin(), saved->second.layers.begin(), saved->second.layers.end());
  }
  return OkStatus();
}

}  // namespace

StatusOr<SaveDirectory> SaveDirectory::Resolve(const Files& files, const std::optional<Path>& root,
                                               const std::string& path) {
  if (path.empty() || path.find('\0') != std::string::npos)
    return InvalidArgument("a save needs the path of a directory");
  RETURN_IF_ERROR(CheckLocalPath(path));
  std::optional<Path> real_root;
  if (root) {
    ASSIGN_OR_RETURN(real_root, Canonical(*root));
  }
  ASSIGN_OR_RETURN(Path real, Confine(real_root ? *real_root / path : Path(path), real_root));
  return SaveDirectory(files, std::move(real_root), std::move(real));
}

StatusOr<Path> SaveDirectory::Locate(std::string_view name) const {
  return Confine(path_ / name, root_);
}

StatusOr<Manifest> SaveDirectory::Read() const {
  ASSIGN_OR_RETURN(const Path manifest, Locate(kManifestFile));
  ASSIGN_OR_RETURN(const bool exists, ExistsByNow(files_, manifest));
  if (exists) return ReadManifest(files_, manifest);

  Path nearest = path_;
  while (!files_.List(nearest).ok() && nearest != root_.value_or(nearest.root_path()))
    nearest = nearest.parent_path();
  const std::vector<std::string> names = files_.List(nearest).value_or(std::vector<std::string>());
  constexpr size_t kShown = 20;
  std::string list;
  for (size_t i = 0; i < std::min(names.size(), kShown); ++i)
    list += (i == 0 ? "" : ", ") + names[i];
  return IoError("no save at {} (it has no {}); {} holds: {}{}", path_.native(), kManifestFile,
                 nearest.native(), names.empty() ? "nothing" : list,
                 names.size() > kShown ? ", ..." : "");
}

StatusOr<Manifest> SaveDirectory::ReadOrEmpty() const {
  ASSIGN_OR_RETURN(const bool exists, files_.Exists(path_ / kManifestFile));
  return exists ? Read() : Manifest();
}

StatusOr<std::string> SaveDirectory::ReadFile(const StoredFile& file) const {
  ASSIGN_OR_RETURN(const Path path, Locate(file.name));
  RETURN_IF_ERROR(CheckSize(files_, path, file));
  ASSIGN_OR_RETURN(std::string bytes, files_.ReadAll(path, kMaxAttachmentBytes));
  RETURN_IF_ERROR(CheckChecksum(path, file, HashBytes(AsBytes(bytes))));
  return bytes;
}

Status SaveDirectory::CheckDraftIsHere(uint64_t id) const {
  ASSIGN_OR_RETURN(const bool exists, ExistsByNow(files_, path_ / MarkerName(id)));
  if (exists) return OkStatus();
  return FailedPrecondition(
      "the servers do not share the directory {}: this one cannot see what server 0 wrote there",
      path_.native());
}

std::string SaveDirectory::PartPrefix(uint64_t id, uint32_t server) {
  return fmt::format("part-{}-{}", Hex(id), server);
}

StatusOr<std::unique_ptr<DraftSave>> DraftSave::Begin(const SaveDirectory& directory, uint64_t id) {
  const Files& files = directory.files();
  RETURN_IF_ERROR(files.CreateDirectories(directory.path()));
  // Declared before `lock`, so that it is destroyed after it: its destructor takes the same lock.
  auto save = std::make_unique<DraftSave>(directory, id);
  ASSIGN_OR_RETURN(const auto lock, LockDirectory(directory.path()));
  const StatusOr<Manifest> manifest = directory.ReadOrEmpty();
  RETURN_IF_ERROR(
      WithContext(manifest.status(), "will not save over a manifest that cannot be read"));
  ASSIGN_OR_RETURN(const auto names, files.List(directory.path()));
  for (const std::string& name : names) {
    if (IdIn(name) == id) return Aborted("the server restarted during the save");
    if (name != MarkerName(IdIn(name))) continue;
    const auto abandoned = FileLock::TryAcquire(directory.path() / name);
    if (abandoned.ok() && *abandoned) LogIfError(Sweep(directory, IdIn(name)), kSweepFailure);
  }
  LogIfError(RemoveStrayParts(directory, *manifest, names), kSweepFailure);
  RETURN_IF_ERROR(files.Create(directory.path() / MarkerName(id)).status());
  ASSIGN_OR_RETURN(save->marker_, FileLock::TryAcquire(directory.path() / MarkerName(id)));
  return save;
}

DraftSave::~DraftSave() {
  if (!marker_) return;
  const auto lock = LockDirectory(directory_.path());
  LogIfError(lock.ok() ? Sweep(directory_, id_) : lock.status(), kSweepFailure);
}

Status DraftSave::Commit(Contents contents) {
  const Files& files = directory_.files();
  const Path& path = directory_.path();
  Manifest added{.variables = contents.variables};
  if (contents.attachment) {
    const Bytes bytes = AsBytes(*contents.attachment);
    added.attachment = {AttachmentName(id_), bytes.size(), HashBytes(bytes)};
    RETURN_IF_ERROR(files.WriteAll(path / added.attachment->name, bytes));
  }
  for (const StoredFile& file : added.Contents())
    RETURN_IF_ERROR(CheckSize(files, path / file.name, file));

  ASSIGN_OR_RETURN(const auto lock, LockDirectory(path));
  ASSIGN_OR_RETURN(const Manifest old, directory_.ReadOrEmpty());
  RETURN_IF_ERROR(CheckNotEmptying(contents, old, path));
  RETURN_IF_ERROR(AddLayers(contents, old));
  Manifest next = contents.replaces_all ? Manifest() : old;
  for (auto& [name, variable] : contents.variables) next.variables[name] = std::move(variable);
  if (added.attachment) next.attachment = added.attachment;

  RETURN_IF_ERROR(MarkReplaced(old));
  return files.Replace(path / kManifestFile, path / ScratchName(id_), AsBytes(SealManifest(next)));
}

Status DraftSave::CommitDeletion() {
  ASSIGN_OR_RETURN(const auto lock, LockDirectory(directory_.path()));
  ASSIGN_OR_RETURN(const Manifest old, directory_.Read());
  RETURN_IF_ERROR(MarkReplaced(old));
  return directory_.files().Remove(directory_.path() / kManifestFile);
}

Status DraftSave::MarkReplaced(const Manifest& old) {
  std::string replaced;
  for (const StoredFile& file : old.Contents()) replaced += file.name + "\n";
  const Files& files = directory_.files();
  RETURN_IF_ERROR(files.WriteAll(directory_.path() / MarkerName(id_), AsBytes(replaced)));
  return files.SyncDirectory(directory_.path());
}

Status DeleteSave(const SaveDirectory& directory) {
  // Checked first, since Begin would create a directory that does not exist.
  RETURN_IF_ERROR(directory.Read().status());
  ASSIGN_OR_RETURN(auto draft, DraftSave::Begin(directory, RandomId()));
  RETURN_IF_ERROR(draft->CommitDeletion());
  draft.reset();
  // This fails if other files remain, which is no error.
  std::error_code ignored;
  if (!directory.is_root()) std::filesystem::remove(directory.path(), ignored);
  return OkStatus();
}

}  // namespace sparsekv
