// Writes and flushes that survive a full or failing disk.
//
// RocksDB stops at its first background I/O error, and in 7.8 DB::Resume can hang or abort. So we
// hide such errors from it, which is safe because the live database is never reopened, and do the
// refusing and retrying here.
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

// One of rocksdb::DB::Properties.
uint64_t Property(rocksdb::DB& db, const std::string& name);

// Thread-safe.
class RocksDbWriter {
 public:
  // RocksDB's background errors go to `report`, which must outlive the database.
  explicit RocksDbWriter(BackgroundErrors& report);

  // The database must be opened with it.
  std::shared_ptr<rocksdb::EventListener> listener() const;

  // Fails while earlier writes cannot be flushed. Those stay readable in their memtables.
  Status Write(rocksdb::DB& db, rocksdb::WriteBatch& batch);
  Status Flush(rocksdb::DB& db);
  // Flushes, and keeps the memtables empty for as long as the lock is held. RocksDB's own waits
  // for a flush would never end if it failed.
  StatusOr<std::unique_lock<std::mutex>> FlushAndHold(rocksdb::DB& db);
  // RocksDB never holds up ingested files. Those at level 0 keep their filters in memory, and too
  // many stop all writes. This waits for compaction to catch up, unless that fails or takes long.
  void WaitForRoomAtLevel0(rocksdb::DB& db);

 private:
  class Events;

  Status FlushLocked(rocksdb::DB& db);

  const std::shared_ptr<Events> events_;
  Mutex mutex_;                  // One write or flush at a time.
  uint64_t errors_cleared_ = 0;  // Guarded by mutex_. How many came before the last good flush.
};

}  // namespace sparsekv
