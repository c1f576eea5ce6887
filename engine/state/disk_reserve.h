// Disk space that a data directory sets aside. When the disk is full, it lets the store still open,
// and drop a variable to make room.
#pragma once

#include <atomic>

#include <absl/functional/function_ref.h>

#include "base/files.h"
#include "base/mutex.h"

namespace sparsekv {

inline constexpr std::string_view kReserveFile = "reserve";

// The space is allocated past the end of an empty file, so copying the directory does not copy it.
// On a file system that cannot do that, there is no reserve. Thread-safe.
class DiskReserve {
 public:
  explicit DiskReserve(const Path& root) : path_(root / kReserveFile) {}

  // Allocates the reserve, or as much of it as the disk has room for.
  void Fill();
  // Frees all but `kept_bytes` of the reserve, runs `work`, and allocates the reserve again.
  Status Lend(uint64_t kept_bytes, absl::FunctionRef<Status()> work);
  // Whether Lend is running. Writes must wait then, or they would use up the freed space.
  bool lent() const { return lent_; }

 private:
  // Allocates as much of `bytes` as it can, and returns whether that was all.
  bool Allocate(uint64_t bytes) const;

  const Path path_;
  Mutex mutex_;  // Held for the whole of Lend.
  bool full_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> lent_ = false;
};

}  // namespace sparsekv
