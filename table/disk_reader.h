// Reads rows from RocksDB by key, with many reads in flight. Reads within one MultiGet are serial,
// so the disk's queue depth comes from threads.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "base/threads.h"
#include "table/disk_tier.h"

namespace rocksdb {
class DB;
}

namespace sparsekv {

// Copies a value from RocksDB into a full-sized record.
Status CopyStoredRow(std::string_view value, RecordSizes sizes, Row& out);

// Thread-safe. Its methods are those of DiskTier.
class DiskReader {
 public:
  Status Read(rocksdb::DB& db, DiskTable table, std::span<const Key> keys, Records& out);
  Status InParallel(size_t count, absl::FunctionRef<Status(size_t)> task);
  DiskReads reads() const;

 private:
  using Clock = std::chrono::steady_clock;

  size_t Width() const;
  void NoteReadsInFlight(int change, size_t keys);

  std::once_flag threads_started_;
  std::optional<ThreadPool> threads_;
  // Above zero while recent reads have waited for the device, and not come from the page cache.
  std::atomic<int> device_waits_ = 0;
  std::atomic<uint64_t> pieces_read_ = 0;

  mutable Mutex mutex_;
  DiskReads reads_ ABSL_GUARDED_BY(mutex_);
  int in_flight_ ABSL_GUARDED_BY(mutex_) = 0;
  Clock::time_point last_change_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
