// Has RocksDB leave out the rows of purged tables whenever it compacts a file. Unlike a deletion,
// that needs no write of its own, and so works on a full disk.
#pragma once

#include <set>

#include "base/mutex.h"
#include "table/disk_tier.h"

namespace rocksdb {
struct Options;
}

namespace sparsekv {

// Thread-safe. It must outlive the database.
class PurgeFilter {
 public:
  void Install(rocksdb::Options& options) const;

  void Add(TableId table);
  bool Contains(TableId table) const;

 private:
  mutable Mutex mutex_;
  std::set<TableId> purged_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
