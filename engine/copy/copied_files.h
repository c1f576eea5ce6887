// The files that a primary sends to a backup: those of a recovery point, and those of changes.
// Their paths are relative to the data directory.
#pragma once

#include "engine/state/data_directory.h"

namespace sparsekv {

// The folders of changes. See ReplayParts.
StatusOr<std::vector<std::string>> ListChangeFolders(const Files& files, const Path& root);
// What a new backup needs beside the recovery file. A change's files may be removed at any time.
StatusOr<std::vector<Path>> ListSeedFiles(const Files& files, const Path& root,
                                          const RecoveryPoint& point);

// Writes the files that arrive, a piece at a time. Not thread-safe.
class FileReceiver {
 public:
  FileReceiver(Files files, Path root) : files_(std::move(files)), root_(std::move(root)) {}

  // Refuses any path but those that a primary sends. A file is synced with its last piece.
  Status Add(const Path& path, Bytes piece, bool is_last);

 private:
  const Files files_;
  const Path root_;
  Path path_;
  std::unique_ptr<OutputFile> file_;
};

// These four are for a data directory whose store is not open.

// Deletes the store's files, and leaves any others.
Status DeleteStore(const Files& files, const Path& root);
// Deletes the stores that a server's directory has in itself and in folders, except the one in the
// folder `kept`. An empty name stands for the directory itself.
Status DeleteStoresBut(const Files& files, const Path& root,
                       const std::optional<std::string>& kept);
// Makes a store of the seed files, once all of them have arrived.
Status CommitSeed(const Files& files, const Path& root, Bytes recovery_file);
// Undoes the changes after `position`, which must not be before the recovery point.
Status CutStoreBack(const Files& files, const Path& root, uint64_t position);

}  // namespace sparsekv
