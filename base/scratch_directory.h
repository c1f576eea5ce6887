// Temporary directories that are cleaned up even after a crash.
#pragma once

#include "base/files.h"

namespace sparsekv {

// A private directory, which the destructor removes. If the process dies first, the directory is
// removed when any process of this user next makes a scratch directory in the same parent.
class ScratchDirectory {
 public:
  // An empty `parent` is the system's temporary directory.
  static StatusOr<std::unique_ptr<ScratchDirectory>> In(Path parent);
  ScratchDirectory(Path path, std::unique_ptr<FileLock> lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}
  ~ScratchDirectory();

  const Path& path() const { return path_; }

 private:
  const Path path_;
  const std::unique_ptr<FileLock> lock_;
};

}  // namespace sparsekv
