// Replaces the save in a directory atomically. See docs/formats/save.md.
#pragma once

#include "engine/save/save_directory.h"

namespace sparsekv {

// A save in progress, held by server 0. A marker file shows other saves that its files are in use.
// Not thread-safe.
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

  // Creates the directory if need be. The draft also clears away what abandoned saves left.
  static StatusOr<std::unique_ptr<DraftSave>> Begin(const SaveDirectory& directory, uint64_t id);
  // Before a commit, deletes this save's files. After one, deletes the files that it replaced.
  virtual ~DraftSave() = default;

  // Replaces the manifest. The parts must already be synced.
  Status Commit(const Contents& contents);
  // Removes the manifest, so that the destructor deletes the files that it named.
  Status CommitDeletion();

 protected:
  // Given the old manifest, which is empty if there is no save, returns the new one or nothing.
  using Edit = absl::FunctionRef<StatusOr<std::optional<Manifest>>(const Manifest& old)>;

  static constexpr std::string_view kSweepFailure =
      "files of an earlier save stay until the next save";

  DraftSave(SaveDirectory directory, uint64_t id) : directory_(std::move(directory)), id_(id) {}

  const SaveDirectory& directory() const { return directory_; }
  uint64_t id() const { return id_; }

 private:
  virtual Status Start() = 0;
  // Checks that the `added` files are there, and applies `edit` as one step among all saves into
  // the directory. It may call `edit` more than once.
  virtual Status Replace(std::span<const StoredFile> added, Edit edit) = 0;

  const SaveDirectory directory_;
  const uint64_t id_;
};

// The two kinds of draft, for Begin.
std::unique_ptr<DraftSave> NewDraftOnDisk(const SaveDirectory& directory, uint64_t id);
std::unique_ptr<DraftSave> NewDraftInS3(const SaveDirectory& directory, uint64_t id);

// Deletes the save's files, and then the directory if that has left it empty. Other files stay.
Status DeleteSave(const SaveDirectory& directory);

}  // namespace sparsekv
