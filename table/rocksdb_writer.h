// Writes and flushes that survive a full or failing disk.
//
// RocksDB stops at its first background I/O error, and in 7.8 DB::Resume can hang or abort. So we
// hide such errors from RocksDB, and this class refuses writes and retries flushes instead. That is
// safe because recovery starts from a checkpoint, and never reopens the live database.
#pragma once

#include <memory>

#include "base/background_errors.h"
#include "base/mutex.h"

namespace rocksdb {
class DB;
class EventListener;
class WriteBatch;
}  // namespace rocksdb

namespace sparsekv {

// Returns the value of an integer property from rocksdb::DB::Properties.
uint64_t Property(rocksdb::DB& db, const std::string& name);

// Thread-safe.
class RocksDbWriter {
 public:
  // RocksDB's background errors go to `report`, which must outlive the database.
  explicit RocksDbWriter(BackgroundErrors& report);

  // The database must be opened with this listener.
  std::shared_ptr<rocksdb::EventListener> listener() const;

  // Fails while earlier writes cannot be flushed. Their rows stay readable in the memtables.
  Status Write(rocksdb::DB& db, rocksdb::WriteBatch& batch);
  Status Flush(rocksdb::DB& db);
  // Flushes, and returns a lock that blocks writes, so that the memtables stay empty. RocksDB then
  // has no reason to wait for a flush, which would take for ever if the flush failed.
  StatusOr<std::unique_lock<std::mutex>> FlushAndHold(rocksdb::DB& db);
  // Waits until compaction has reduced the number of files at level 0, or fails, or takes too long.
  // Call it before ingesting, which RocksDB does not throttle. Files at level 0 keep their filters
  // in memory, and too many of them stop all writes.
  void WaitForRoomAtLevel0(rocksdb::DB& db);

 private:
  class Events;

  Status FlushLocked(rocksdb::DB& db) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Events> events_;
  Mutex mutex_;  // Lets one write or flush run at a time.
  // How many background errors had occurred when the last successful flush began.
  uint64_t errors_cleared_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sparsekv
