// Puts all of a store's changes in one order, and logs them in that order. Its mutex is known
// elsewhere as the commit lock.
#pragma once

#include "base/hash.h"
#include "base/mutex.h"
#include "engine/log/backups.h"
#include "engine/log/log.h"

namespace sparsekv {

// Thread-safe, except for ReplayAs and Start, which are called before the store takes calls.
class CommitOrder {
 public:
  struct Change {
    Origin origin;
    std::string_view catalog_change;
    std::span<const WriteOp> ops;
  };

  // Under the commit lock, calls `check`, logs the change, and calls `effect`, which must be quick.
  // Returns false, having done none of this, if the change is a retry that was already applied.
  StatusOr<bool> Commit(const Change& change, absl::FunctionRef<Status()> check,
                        absl::FunctionRef<void()> effect);

  // Waits until all changes so far are as durable as the store's options promise, and returns the
  // receipt of the latest. `sync` forces a sync of the log, if there is one.
  StatusOr<Receipt> Acknowledge(bool sync = false);
  // The receipt of the latest change that a failover would keep.
  Receipt LatestCopied() const;

  // Runs `body` under the commit lock.
  void WithCommitsPaused(absl::FunctionRef<void()> body) {
    const MutexLock lock(mutex_);
    body();
  }

  // For replay: gives the next commits the id of the run (see Receipt) that first made them.
  void ReplayAs(uint64_t run) { run_ = run; }
  // Begins a new run, whose commits go to `log`. Each pointer may be null, or must outlive all
  // later calls.
  void Start(Log* log, bool sync_every_write, Backups* backups);

  uint64_t run() const { return run_; }
  Backups* backups() const { return backups_; }
  RetryLedger& ledger() { return ledger_; }

 private:
  // The commit lock. It keeps commits apart, and with them Log::Append and Table::TakeTurn. It also
  // guards some fields of Variable. Take it before the catalog's lock and any shard's.
  Mutex mutex_;
  uint64_t run_ = RandomId();
  Log* log_ = nullptr;
  bool sync_every_write_ = false;
  Backups* backups_ = nullptr;
  Receipt before_run_;  // Of the last change before this run.
  RetryLedger ledger_;
};

}  // namespace sparsekv
