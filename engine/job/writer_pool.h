// The ids by which servers recognize a client's retries. Each write in progress has its own.
#pragma once

#include "base/hash.h"
#include "base/mutex.h"
#include "sparsekv/store.h"

namespace sparsekv {

// Thread-safe.
class WriterPool {
 public:
  Store::WriteId Take() {
    const MutexLock lock(mutex_);
    if (idle_.empty()) return {RandomId(), 1};
    const Store::WriteId id = idle_.back();
    idle_.pop_back();
    return id;
  }

  // Call it only if the write is done on all of its servers, or can reach none of them any more.
  void GiveBack(Store::WriteId id) {
    const MutexLock lock(mutex_);
    idle_.push_back({id.writer, id.sequence + 1});
  }

 private:
  Mutex mutex_;
  std::vector<Store::WriteId> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
