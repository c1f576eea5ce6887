// Finds and reads a save's directory, on a disk or in S3. See docs/formats/save.md.
#pragma once

#include "engine/save/manifest.h"

namespace sparsekv {

class S3Client;

// Returns an s3:// URL in its plain form, or the real path of a directory, which need not exist.
StatusOr<Path> NormalSavePath(const std::string& path);

// Thread-safe.
class SaveDirectory {
 public:
  // If `root` is given, `path` is relative to it. Neither the path nor a link among the save's
  // files may then lead outside `root`. Either may be an s3:// URL, and `files` is then unused.
  static StatusOr<SaveDirectory> Resolve(const Files& files, const std::optional<Path>& root,
                                         const std::string& path);

  // The real path of one of the save's files. Fails if it is outside the root.
  StatusOr<Path> Locate(std::string_view name) const;
  // Reads a whole file, and checks its size and checksum.
  StatusOr<std::string> ReadFile(const StoredFile& file) const;
  // Reads the manifest. If there is none, the error lists what the directory does hold.
  StatusOr<Manifest> Read() const;
  StatusOr<Manifest> ReadOrEmpty() const;
  // Some text that changes whenever the manifest does, and is cheap to get. It is empty if there is
  // no save.
  std::string Fingerprint() const;

  // Fails unless the marker file of the DraftSave `id` is here. That shows that this server and
  // server 0 see the same directory.
  Status CheckDraftIsHere(uint64_t id) const;

  const Files& files() const { return files_; }
  const Path& path() const { return path_; }
  bool is_root() const { return root_ == path_; }
  // Null for a directory on a disk.
  S3Client* s3() const { return s3_.get(); }

 private:
  SaveDirectory(Files files, std::optional<Path> root, Path path, std::shared_ptr<S3Client> s3)
      : files_(std::move(files)),
        root_(std::move(root)),
        path_(std::move(path)),
        s3_(std::move(s3)) {}

  Status NoSaveHere() const;

  Files files_;
  std::optional<Path> root_;
  Path path_;
  std::shared_ptr<S3Client> s3_;
};

}  // namespace sparsekv
