// Disk space that a data directory holds back, so that on a full disk it can still be opened, and a
// variable dropped to make room.
#pragma once

#include <atomic>

#include <absl/functional/function_ref.h>

#include "base/files.h"
#include "base/mutex.h"

namespace sparsekv {

inline constexpr std::string_view kReserveFile = "reserve";

// The space is blocks beyond the end of an empty file, so a copy of the directory does not carry
// it. A file system that cannot allocate such blocks has no reserve. Thread-safe.
class DiskReserve {
 public:
  explicit DiskReserve(const Path& root) : path_(root / kReserveFile) {}

  // Takes as much of its size as the disk has room for.
  void Fill();
  // Frees all but `kept_bytes` for `work`, and afterwards fills up again. One loan at a time.
  Status Lend(uint64_t kept_bytes, absl::FunctionRef<Status()> work);
  // Writes wait meanwhile, or they would take the space.
  bool lent() const { return lent_; }

 private:
  // Returns whether it got them all.
  bool Allocate(uint64_t bytes) const;

  const Path path_;
  Mutex mutex_;        // Held through a loan.
  bool full_ = false;  // Guarded by mutex_.
  std::atomic<bool> lent_ = false;
};

}  // namespace sparsekv
