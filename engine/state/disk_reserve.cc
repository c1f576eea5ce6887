#include "engine/state/disk_reserve.h"

#include <fcntl.h>
#include <unistd.h>

namespace sparsekv {
namespace {

constexpr uint64_t kReserveBytes = 16 * kMiB;
// Some file systems allocate all that is asked or nothing, so a nearly full disk is claimed in
// pieces of this size.
constexpr uint64_t kPieceBytes = 64 * kKiB;

}  // namespace

bool DiskReserve::Allocate(uint64_t bytes) const {
  const int file = open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  if (file < 0) return false;
  const auto allocate = [&](uint64_t offset, uint64_t count) {
    return fallocate(file, FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                     static_cast<off_t>(count)) == 0;
  };
  const bool whole = allocate(0, bytes);
  if (!whole) {
    for (uint64_t held = 0; held < bytes && allocate(held, kPieceBytes);) held += kPieceBytes;
  }
  close(file);
  return whole;
}

void DiskReserve::Fill() {
  const MutexLock lock(mutex_);
  if (!full_) full_ = Allocate(kReserveBytes);
}

Status DiskReserve::Lend(uint64_t kept_bytes, absl::FunctionRef<Status()> work) {
  const MutexLock lock(mutex_);
  lent_ = true;
  if (truncate(path_.c_str(), 0) == 0 && kept_bytes != 0) Allocate(kept_bytes);
  const Status status = work();
  full_ = Allocate(kReserveBytes);
  lent_ = false;
  return status;
}

}  // namespace sparsekv
