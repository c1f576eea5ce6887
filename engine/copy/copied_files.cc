#include "engine/copy/copied_files.h"

#include <algorithm>

namespace sparsekv {
namespace {

bool IsCopiedFile(const Path& path) {
  const std::vector<Path> parts(path.begin(), path.end());
  const auto is_plain = [](const Path& part) {
    return !part.empty() && !part.native().starts_with('.') &&
           part.native().find('\0') == std::string::npos;
  };
  return (parts.size() == 2 || parts.size() == 3) && std::ranges::all_of(parts, is_plain) &&
         (IsPoint(parts[0].native()) || IsLoad(parts[0].native()));
}

// Keeps out the tools that read a stopped store.
StatusOr<std::unique_ptr<FileLock>> LockStore(const Files& files, const Path& root) {
  ASSIGN_OR_RETURN(const bool has_lock_file, files.Exists(root / kLockFile));
  if (!has_lock_file) return nullptr;
  ASSIGN_OR_RETURN(auto lock, FileLock::TryAcquire(root / kLockFile));
  if (!lock) return Unavailable("{} is in use by another process", root.native());
  return lock;
}

}  // namespace

StatusOr<std::vector<std::string>> ListChangeFolders(const Files& files, const Path& root) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, files.List(root));
  std::erase_if(names, [](const std::string& name) { return !IsLoad(name); });
  return names;
}

StatusOr<std::vector<Path>> ListSeedFiles(const Files& files, const Path& root,
                                          const RecoveryPoint& point) {
  std::vector<Path> paths;
  for (const RecoveryPoint::Entry& entry : point.variables) {
    for (const Part& part : entry.saved.layers[0].parts)
      paths.push_back(point.DirectoryIn({}) / part.file.name);
  }
  for (const StoredFile& file : point.rocksdb_files)
    paths.push_back(point.RocksDbIn({}) / file.name);
  ASSIGN_OR_RETURN(const auto folders, ListChangeFolders(files, root));
  for (const std::string& folder : folders) {
    const StatusOr<std::vector<std::string>> names = files.List(root / folder);
    if (!names.ok() && !files.Exists(root / folder).value_or(true)) continue;
    RETURN_IF_ERROR(names.status());
    for (const std::string& name : *names) paths.push_back(Path(folder) / name);
  }
  return paths;
}

Status FileReceiver::Add(const Path& path, Bytes piece, bool is_last) {
  if (!file_ || path != path_) {
    if (!IsCopiedFile(path)) return InvalidArgument("a store has no file of that name");
    RETURN_IF_ERROR(files_.CreatePrivateDirectory(root_ / *path.begin()));
    RETURN_IF_ERROR(files_.CreateDirectories(root_ / path.parent_path()));
    ASSIGN_OR_RETURN(file_, files_.Create(root_ / path));
    path_ = path;
  }
  RETURN_IF_ERROR(file_->Append(piece));
  if (!is_last) return OkStatus();
  RETURN_IF_ERROR(std::exchange(file_, nullptr)->Sync());
  return files_.SyncDirectory(root_ / path.parent_path());
}

Status DeleteStore(const Files& files, const Path& root) {
  ASSIGN_OR_RETURN(const auto lock, LockStore(files, root));
  ASSIGN_OR_RETURN(const auto names, files.List(root));
  RETURN_IF_ERROR(files.RemoveTree(root / kRecoveryFile));
  for (const std::string& name : names) {
    if (IsStoresDirectory(name) || name == kReserveFile)
      RETURN_IF_ERROR(files.RemoveTree(root / name));
  }
  return files.SyncDirectory(root);
}

Status DeleteStoresBut(const Files& files, const Path& root,
                       const std::optional<std::string>& kept) {
  if (kept != "") RETURN_IF_ERROR(DeleteStore(files, root));
  ASSIGN_OR_RETURN(const auto names, files.List(root));
  for (const std::string& name : names) {
    if (IsStoreFolder(name) && name != kept) RETURN_IF_ERROR(files.RemoveTree(root / name));
  }
  return OkStatus();
}

Status CommitSeed(const Files& files, const Path& root, Bytes recovery_file) {
  RETURN_IF_ERROR(Log::CreateEmpty(files, root / kLogDirectory));
  return files.Replace(root / kRecoveryFile, root / kRecoveryDraftFile, recovery_file);
}

Status CutStoreBack(const Files& files, const Path& root, uint64_t position) {
  ASSIGN_OR_RETURN(const auto lock, LockStore(files, root));
  ASSIGN_OR_RETURN(const RecoveryPoint point, ReadRecoveryPoint(files, root));
  if (point.position > position)
    return Unavailable("a recovery point has meanwhile passed record {}", position);
  return Log::CutBack(files, root / kLogDirectory, point.position, position);
}

}  // namespace sparsekv
