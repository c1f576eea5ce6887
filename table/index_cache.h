// Keeps the indexes and filters of RocksDB's files in memory, and chooses their layout.
//
// While they fit, each file has them whole, which makes a read a third faster. Beyond that, new
// files have them in pieces of 4 KiB, and a read fetches the pieces that the cache lacks.
#pragma once

#include <atomic>
#include <memory>

#include "table/memory_pool.h"
#include "table/merge_plan.h"

namespace rocksdb {
class Cache;
struct Options;
struct TableProperties;
}  // namespace rocksdb

namespace sparsekv {

// Thread-safe. It must outlive the database, and `pool` must outlive it.
class IndexCache {
 public:
  // The cache has `own_bytes`. It takes up to as many again from `pool` as the files need them.
  IndexCache(size_t own_bytes, MemoryPool& pool);
  ~IndexCache();

  void Install(rocksdb::Options& options) const;
  // Call it as the database's files change.
  void Update(std::span<const DiskFile> files);

  bool keeps_whole() const { return keeps_whole_; }
  // The bottom level has most of the keys, and its filters only help with keys that have no row. So
  // it gets them only while there is memory to spare.
  bool filters_bottom() const { return filters_bottom_; }

  size_t most_bytes() const { return 2 * own_bytes_; }
  // The memory in use, apart from what the pool counts.
  size_t own_bytes_used() const;

 private:
  const size_t own_bytes_;
  MemoryPool& pool_;
  std::shared_ptr<rocksdb::Cache> cache_;
  std::atomic<bool> keeps_whole_ = true;
  std::atomic<bool> filters_bottom_ = true;

  Mutex mutex_;
  size_t borrowed_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

// The size of the file's index and filter if it has them whole, and otherwise 0.
uint64_t WholeIndexBytes(const rocksdb::TableProperties& file);

}  // namespace sparsekv
