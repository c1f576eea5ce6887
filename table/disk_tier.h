// The rows that have spilled from memory, in one RocksDB database. See
// docs/formats/data-directory.md.
#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/background_errors.h"
#include "base/files.h"
#include "table/row.h"

namespace rocksdb {
class Snapshot;
}

namespace sparsekv {

// An id is never reused while the disk has any trace of it, so a purged table's rows can linger
// harmlessly.
using TableId = uint32_t;

struct DiskTable {
  TableId id = 0;
  RecordSizes sizes;
};

struct StoredFile {
  std::string name;
  uint64_t bytes = 0;
  uint64_t checksum = 0;
};

// Thread-safe. RocksDB's write-ahead log is off, so only what a Checkpoint holds survives a
// restart.
class DiskTier {
 public:
  // The database at one instant. Release it before the tier is destroyed.
  using View = std::shared_ptr<const rocksdb::Snapshot>;

  // Memtables, block cache, filters and indexes share `memory_bytes`. `errors` must outlive the
  // tier.
  static StatusOr<std::unique_ptr<DiskTier>> Open(const Files& files, const Path& directory,
                                                  size_t memory_bytes, bool direct_reads,
                                                  BackgroundErrors& errors);
  virtual ~DiskTier() = default;

  // Replaces `out` with one full-sized record for each key, marked absent if the disk has no row.
  // Keys must be distinct within a call to Read, Write or Ingest.
  virtual Status Read(DiskTable table, std::span<const Key> keys, Records& out) = 0;
  // Stores the present records, and deletes the keys of absent ones.
  virtual Status Write(DiskTable table, const Records& records) = 0;
  // Adds present records as one sorted file, which is faster than Write for megabytes at a time.
  virtual Status Ingest(DiskTable table, const Records& records) = 0;

  // Visits rows in hash order from `first_hash`, until `visit` returns false. A null `view` reads
  // the current rows.
  virtual Status Scan(DiskTable table, uint64_t first_hash, const View& view,
                      absl::FunctionRef<bool(const Row&)> visit) = 0;
  virtual View TakeView() = 0;

  // These delete the rows of tables that no longer exist. They work in the background, and retry
  // until they succeed.
  virtual void Purge(TableId table) = 0;
  virtual void PurgeAllBut(std::span<const TableId> kept) = 0;
  // Attempts the pending purges now, so that the next checkpoint need not keep their rows.
  virtual void FinishPurges() = 0;
  // Returns an id above that of every table in the database's files.
  virtual TableId FirstUnusedId() const = 0;
  // Data directories of version 1 reused ids, so the files may still hold purged rows of an earlier
  // table with this id, which Scan would show. If so, this rewrites the table's files without them.
  // It calls `advanced` now and then to report progress.
  virtual Status DropPurgedRowsUnder(TableId table, absl::FunctionRef<Status()> advanced) = 0;

  virtual Status Flush() = 0;
  // Creates `directory` as a synced copy, mostly of hard links. Nothing may Write meanwhile.
  virtual StatusOr<std::vector<StoredFile>> Checkpoint(const Path& directory) = 0;

  virtual uint64_t file_bytes() const = 0;
  virtual uint64_t memory_bytes() const = 0;
};

}  // namespace sparsekv
