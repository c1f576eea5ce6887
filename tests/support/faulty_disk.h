// A file system for tests, which injects errors and simulates crashes and power loss.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <random>

#include "base/files.h"

namespace sparsekv {

// The contents of each file, by relative path. A directory maps to nullopt.
using DiskImage = std::map<Path, std::optional<std::string>>;

void WriteImage(const DiskImage& image, const Path& root);

// Passes calls to the real disk under `root`, and mirrors in memory what they write. Files that
// were there before are missing from its images. Syncs are only recorded, not done. Thread-safe.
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

  // `decide` runs before each call to the disk, never on two threads at once, and chooses its
  // fault. It may call AfterProcessCrash and AfterPowerLoss.
  void Intercept(std::function<Fault(const Call&)> decide);
  // Syncs for which `skip` returns true succeed but do nothing, as if the store had left them out.
  void SkipSyncs(std::function<bool(const Call&)> skip);

  DiskImage AfterProcessCrash() const;
  // Only what was synced. With `luck`, a random share of the unsynced changes survives too.
  DiskImage AfterPowerLoss(std::mt19937_64* luck = nullptr) const;

 private:
  class System;
  std::shared_ptr<System> system_;
};

// The real disk without its syncs, for stores that only need to be read once.
Files UnsyncedFiles();

}  // namespace sparsekv
