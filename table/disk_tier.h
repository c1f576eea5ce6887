// The rows that have spilled from memory, in one RocksDB database. See
// docs/formats/data-directory.md.
#pragma once

#include <absl/functional/function_ref.h>

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/background_errors.h"
#include "base/files.h"
#include "table/memory_pool.h"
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

// The reads by key so far, and the time during which any was in flight.
struct DiskReads {
  uint64_t keys = 0;
  std::chrono::steady_clock::duration time{};
};

// A new file for the disk tier. Used by one thread.
class SortedFile {
 public:
  virtual ~SortedFile() = default;
  // Rows must come in the order of their tables' ids, and then of their keys' hashes. An absent row
  // erases its key.
  virtual Status Append(DiskTable table, const Row& row) = 0;
};

// How many files, each with a thread of its own, should share a new run of this size.
size_t FilesPerRun(size_t bytes);

// Thread-safe. Rows enter only as whole sorted files, so RocksDB's log and memtables are unused.
// Only what a Checkpoint holds survives a restart.
class DiskTier {
 public:
  // The database at one instant. Release it before the tier is destroyed.
  using View = std::shared_ptr<const rocksdb::Snapshot>;

  // Filters and indexes get `memory_bytes`, and as many again from `pool` if they need them. `pool`
  // and `errors` must outlive the tier.
  static StatusOr<std::unique_ptr<DiskTier>> Open(const Files& files, const Path& directory,
                                                  size_t memory_bytes, MemoryPool& pool,
                                                  bool direct_reads, BackgroundErrors& errors);
  virtual ~DiskTier() = default;

  // Replaces `out` with one full-sized record for each key, marked absent if the disk has no row.
  // Keys must be distinct.
  virtual Status Read(DiskTable table, std::span<const Key> keys, Records& out) = 0;
  virtual DiskReads reads() const = 0;
  // Runs task(0) ... task(count - 1), as many at once as keep the disk or the cores busy. Returns
  // the first error, after which no more tasks start. Tasks may call any method.
  virtual Status InParallel(size_t count, absl::FunctionRef<Status(size_t)> task) = 0;

  // Has `fill` write `files` files in parallel, and adds all or none. Their ranges must not
  // overlap.
  virtual Status AddRun(size_t files, absl::FunctionRef<Status(size_t, SortedFile&)> fill) = 0;
  // Adds records with distinct keys, in any order, as one run. It is for filling a new table, and
  // puts off most merges until EndIngesting, or the next AddRun or Purge.
  virtual Status Ingest(DiskTable table, const Records& records) = 0;
  virtual void EndIngesting() = 0;
  // A replay puts off most merges too. The recovery point has links to the files that they would
  // replace, so they would free nothing, and could take the disk space that the replay needs.
  virtual void SetReplaying(bool replaying) = 0;

  struct ScanOptions {
    uint64_t first_hash = 0;
    View view = nullptr;  // Null reads the current rows.
    uint32_t since = 0;   // Leaves out the rows that last changed before this epoch.
  };
  // Visits rows in hash order, until `visit` returns false.
  virtual Status Scan(DiskTable table, const ScanOptions& options,
                      absl::FunctionRef<bool(const Row&)> visit) = 0;
  virtual View TakeView() = 0;

  // These delete the rows of tables that no longer exist. They work in the background, and retry
  // until they succeed.
  virtual void Purge(TableId table) = 0;
  virtual void PurgeAllBut(std::span<const TableId> kept) = 0;
  // Attempts the pending purges now, so that the next checkpoint need not keep their rows. Returns
  // false if a merge that is running has some of their files.
  virtual bool FinishPurges() = 0;
  // Returns an id above that of every table in the database's files.
  virtual TableId FirstUnusedId() const = 0;
  // Data directories of version 1 reused ids, so the files may still hold purged rows of an earlier
  // table with this id, which Scan would show. If so, this rewrites the table's files without them.
  // It calls `advanced` now and then to report progress.
  virtual Status DropPurgedRowsUnder(TableId table, absl::FunctionRef<Status()> advanced) = 0;

  // Creates `directory` as a synced copy, mostly of hard links.
  virtual StatusOr<std::vector<StoredFile>> Checkpoint(const Path& directory) = 0;
  // The size of the files that a checkpoint keeps, and that the database has since replaced.
  virtual uint64_t ReplacedBytes(std::span<const StoredFile> checkpoint) const = 0;

  virtual uint64_t file_bytes() const = 0;
  // Leaves out what the pool counts.
  virtual uint64_t memory_bytes() const = 0;
};

}  // namespace sparsekv
