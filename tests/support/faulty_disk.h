// A file layer that fails calls, and that knows what a power loss would leave.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <random>

#include "base/files.h"

namespace sparsekv {

// Relative paths with their contents. A directory has none.
using DiskImage = std::map<Path, std::optional<std::string>>;

void WriteImage(const DiskImage& image, const Path& root);

// Passes calls below `root`, which must start empty, to the real disk. It records syncs instead
// of doing them. Thread-safe.
class FaultyDisk {
 public:
  enum class Fault : uint8_t { kNone, kNoSpace, kIoError };
  struct Call {
    std::string_view name;  // "create", "append", "sync", "sync directory", "read", ...
    Path path;              // Relative to the root.
    bool takes_space;
  };

  explicit FaultyDisk(Path root);

  Files files() const;

  // Asked before each call, one call at a time. It may take an image.
  void Intercept(std::function<Fault(const Call&)> decide);
  // The syncs that it picks succeed and do nothing, as if the store had left them out.
  void SkipSyncs(std::function<bool(const Call&)> skip);

  DiskImage AfterProcessCrash() const;
  // What was synced, and with `luck`, a random part of the rest.
  DiskImage AfterPowerLoss(std::mt19937_64* luck = nullptr) const;

 private:
  class System;
  std::shared_ptr<System> system_;
};

// The real disk without its syncs, for stores that only need to be read once.
Files UnsyncedFiles();

}  // namespace sparsekv
