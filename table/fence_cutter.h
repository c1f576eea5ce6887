// Has RocksDB's compactions end their files at the fences; see FindFences.
#pragma once

#include <vector>

#include "base/mutex.h"
#include "table/disk_key.h"

namespace rocksdb {
struct Options;
}

namespace sparsekv {

// Thread-safe. It must outlive the database.
class FenceCutter {
 public:
  void Install(rocksdb::Options& options) const;

  // `fences` must be sorted. They apply to the compactions that start from now on.
  void Set(std::vector<DiskPosition> fences);
  std::vector<DiskPosition> fences() const;

 private:
  mutable Mutex mutex_;
  std::vector<DiskPosition> fences_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
