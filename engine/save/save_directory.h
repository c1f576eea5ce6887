// A save's directory, and the steps that change it all at once. See docs/formats/save.md.
#pragma once

#include "engine/save/manifest.h"

namespace sparsekv {

class SaveDirectory {
 public:
  // With a `root`, `path` is relative to it, and neither it nor any file may lead outside.
  static StatusOr<SaveDirectory> Resolve(const Files& files, const std::optional<Path>& root,
                                         const std::string& path);

  // Where to read the file of this name.
  StatusOr<Path> Locate(std::string_view name) const;
  // All of it, checked against its size and checksum.
  StatusOr<std::string> ReadFile(const StoredFile& file) const;
  // Without a save, an error that lists what is there.
  StatusOr<Manifest> Read() const;
  StatusOr<Manifest> ReadOrEmpty() const;

  // Fails unless the DraftSave of this id is in this very directory.
  Status CheckPending(uint64_t id) const;
  static std::string PartPrefix(uint64_t id, uint32_t server);

  const Files& files() const { return files_; }
  const Path& path() const { return path_; }

 private:
  SaveDirectory(Files files, std::optional<Path> root, Path path)
      : files_(std::move(files)), root_(std::move(root)), path_(std::move(path)) {}

  Files files_;
  std::optional<Path> root_;
  Path path_;
};

// A save in the making, held by server 0. Its marker file stays locked while it lives, which is
// how a later save tells abandoned files from those in use.
class DraftSave {
 public:
  struct Contents {
    SavedVariables variables;  // One layer each.
    // For each increment, the id of the layer that it follows.
    std::map<std::string, uint64_t, std::less<>> bases;
    bool replaces_all = false;
    std::optional<std::string_view> attachment;
  };

  // Creates the directory if need be, and clears away what abandoned saves left in it.
  static StatusOr<std::unique_ptr<DraftSave>> Begin(const SaveDirectory& directory, uint64_t id);
  DraftSave(SaveDirectory directory, uint64_t id) : directory_(std::move(directory)), id_(id) {}
  // Deletes this save's files, or after a commit those that it replaced.
  ~DraftSave();

  // The parts must be synced.
  Status Commit(Contents contents);

 private:
  SaveDirectory directory_;
  uint64_t id_;
  std::unique_ptr<FileLock> marker_;
};

}  // namespace sparsekv
