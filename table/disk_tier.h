// The rows that have left memory, in one RocksDB database. See docs/formats/data-directory.md.
#pragma once

#include <absl/functional/function_ref.h>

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

// Never reused while the disk has any trace of it, so a purged table's rows can linger harmlessly.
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

// Thread-safe. It has no log: only a checkpoint survives the process.
class DiskTier {
 public:
  // The database at one instant. Release it before the tier goes.
  using View = std::shared_ptr<const rocksdb::Snapshot>;

  // Memtables, block cache, filters and indexes share `memory_bytes`. `errors` must outlive the
  // tier.
  static StatusOr<std::unique_ptr<DiskTier>> Open(const Files& files, const Path& directory,
                                                  size_t memory_bytes, bool direct_reads,
                                                  BackgroundErrors& errors);
  virtual ~DiskTier() = default;

  // Replaces `out` with one full-sized record for each key, which is absent if the disk has none.
  // The keys must be distinct, here and below.
  virtual Status Read(DiskTable table, std::span<const Key> keys, Records& out) = 0;
  // Deletes the keys of absent records.
  virtual Status Write(DiskTable table, const Records& records) = 0;
  // Adds present records as one sorted file, which is faster than Write for megabytes at a time.
  virtual Status Ingest(DiskTable table, const Records& records) = 0;

  // Visits rows in hash order from `first_hash`, until `visit` returns false. `view` may be null.
  virtual Status Scan(DiskTable table, uint64_t first_hash, const View& view,
                      absl::FunctionRef<bool(const Row&)> visit) = 0;
  virtual View FixView() = 0;

  // These free the space of tables that are gone, in the background, and retry until that works.
  virtual void Purge(TableId table) = 0;
  virtual void PurgeAllBut(std::span<const TableId> kept) = 0;
  // Tries that now, so that a checkpoint need not keep such rows.
  virtual void FinishPurges() = 0;
  // Above the id of every table that the disk has a trace of.
  virtual TableId FirstUnusedId() const = 0;
  // Data directories of version 1 reused ids, so under this table may lie the purged rows of an
  // earlier one, which Scan would show. If there are any, this rewrites the table's files without
  // them. It calls `advanced` as it goes.
  virtual Status DropPurgedRowsUnder(TableId table, absl::FunctionRef<void()> advanced) = 0;

  virtual Status Flush() = 0;
  // Creates `directory` as a synced copy, mostly of hard links. Nothing may Write meanwhile.
  virtual StatusOr<std::vector<StoredFile>> Checkpoint(const Path& directory) = 0;

  virtual uint64_t file_bytes() const = 0;
  virtual uint64_t memory_bytes() const = 0;
};

}  // namespace sparsekv
