#pragma once

#include "base/files.h"

namespace sparsekv {

// A private directory that goes with this object. If the process dies first, the next one that
// makes a scratch directory in the same place removes it.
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
