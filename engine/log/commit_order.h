// The one order in which a store's changes happen, and are logged.
#pragma once

#include "base/hash.h"
#include "base/mutex.h"
#include "engine/log/log.h"

namespace sparsekv {

// Thread-safe once started. Its lock is taken before the catalog's and any shard's.
class CommitOrder {
 public:
  struct Change {
    Origin origin;
    std::string_view catalog_change;
    std::span<const WriteOp> ops;
  };

  // Under the lock: unless the change was made before, asks `check`, logs the change, and runs
  // `effect`, which must be quick. Returns whether it did.
  StatusOr<bool> Commit(const Change& change, absl::FunctionRef<Status()> check,
                        absl::FunctionRef<void()> effect);

  // Waits until the changes so far are as durable as the store promises, or synced if `sync` is
  // set and there is a log. Returns their receipt.
  StatusOr<Receipt> Acknowledge(bool sync = false);

  // Runs `body` between two changes.
  void WithCommitsPaused(absl::FunctionRef<void()> body) {
    const MutexLock lock(mutex_);
    body();
  }

  // Replay commits each record under the run that wrote it, with no log.
  void ReplayAs(uint64_t run) { run_ = run; }
  // Begins a new run. `log` may be null, and otherwise must outlive the last call.
  void Start(Log* log, bool sync_every_write);

  RetryLedger& ledger() { return ledger_; }

 private:
  Mutex mutex_;
  uint64_t run_ = RandomId();
  Log* log_ = nullptr;
  bool sync_every_write_ = false;
  RetryLedger ledger_;
};

}  // namespace sparsekv
