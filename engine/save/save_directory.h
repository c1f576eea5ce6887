// Reads a save's directory, and replaces the save in it atomically. See docs/formats/save.md.
#pragma once

#include "engine/save/manifest.h"

namespace sparsekv {

class SaveDirectory {
 public:
  // If `root` is given, `path` is relative to it. Neither the path nor a link among the save's
  // files may then lead outside `root`.
  static StatusOr<SaveDirectory> Resolve(const Files& files, const std::optional<Path>& root,
                                         const std::string& path);

  // The real path of one of the save's files. Fails if it is outside the root.
  StatusOr<Path> Locate(std::string_view name) const;
  // Reads a whole file, and checks its size and checksum.
  StatusOr<std::string> ReadFile(const StoredFile& file) const;
  // Reads the manifest. If there is none, the error lists what the directory does hold.
  StatusOr<Manifest> Read() const;
  StatusOr<Manifest> ReadOrEmpty() const;

  // Fails unless the marker file of the DraftSave `id` is here. That shows that this server and
  // server 0 see the same directory.
  Status CheckDraftIsHere(uint64_t id) const;
  static std::string PartPrefix(uint64_t id, uint32_t server);

  const Files& files() const { return files_; }
  const Path& path() const { return path_; }
  bool is_root() const { return root_ == path_; }

 private:
  SaveDirectory(Files files, std::optional<Path> root, Path path)
      : files_(std::move(files)), root_(std::move(root)), path_(std::move(path)) {}

  Files files_;
  std::optional<Path> root_;
  Path path_;
};

// A save in progress, held by server 0. It keeps a marker file locked for as long as it lives. A
// later save that finds an unlocked marker knows that this save's files were abandoned.
class DraftSave {
 public:
  struct Contents {
    SavedVariables variables;  // One layer each.
    // For each increment, the id of the layer that it follows.
    std::map<std::string, uint64_t, std::less<>> bases;
    // Whether to drop the old save's other variables.
    bool replaces_all = false;
    std::optional<std::string_view> attachment;
  };

  // Creates the directory if need be, and clears away what abandoned saves left in it.
  static StatusOr<std::unique_ptr<DraftSave>> Begin(const SaveDirectory& directory, uint64_t id);
  DraftSave(SaveDirectory directory, uint64_t id) : directory_(std::move(directory)), id_(id) {}
  // Before a commit, deletes this save's files. After one, deletes the files that it replaced.
  ~DraftSave();

  // Replaces the manifest. The parts must already be synced.
  Status Commit(Contents contents);
  // Removes the manifest, so that the destructor deletes the files that it named.
  Status CommitDeletion();

 private:
  // Lists the old save's files in the marker, so that they are deleted even after a crash.
  Status MarkReplaced(const Manifest& old);

  SaveDirectory directory_;
  uint64_t id_;
  std::unique_ptr<FileLock> marker_;
};

// Deletes the save's files, and then the directory if that has left it empty. Other files stay.
Status DeleteSave(const SaveDirectory& directory);

}  // namespace sparsekv
