#include "engine/log/commit_order.h"

namespace sparsekv {

StatusOr<bool> CommitOrder::Commit(const Change& change, absl::FunctionRef<Status()> check,
                                   absl::FunctionRef<void()> effect) {
  if (backups_ != nullptr && backups_->standing_in())
    return FailedPrecondition("this server only stands in for a share that was lost");
  std::optional<EncodedRecord> record;
  if (log_ != nullptr) record.emplace(change.origin, change.catalog_change, change.ops);

  const MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const bool applied, ledger_.Applied(change.origin));
  if (applied) return false;
  if (std::chrono::system_clock::now() > change.origin.deadline) {
    return absl::DeadlineExceededError("the write waited past its deadline, and was not applied");
  }
  RETURN_IF_ERROR(check());
  const Receipt place{run_, ledger_.Latest().position + 1};
  if (record) RETURN_IF_ERROR(log_->Append(place, *record));
  ledger_.Note(place, change.origin);
  effect();
  return true;
}

StatusOr<Receipt> CommitOrder::Acknowledge(bool sync) {
  const Receipt receipt = ledger_.Latest();
  if (log_ != nullptr && (sync || sync_every_write_)) {
    const Status synced = log_->Sync(receipt.position);
    if (!synced.ok())
      return absl::UnknownError(fmt::format(
          "the write was applied, but may not survive power loss: {}", MessageOf(synced)));
  }
  if (backups_ != nullptr) RETURN_IF_ERROR(backups_->AwaitCopies(receipt.position));
  return receipt;
}

Receipt CommitOrder::LatestCopied() const {
  if (backups_ == nullptr) return ledger_.Latest();
  const uint64_t copied = backups_->copied();
  return copied > before_run_.position ? Receipt{run_, copied} : before_run_;
}

void CommitOrder::Start(Log* log, bool sync_every_write, Backups* backups) {
  run_ = RandomId();
  log_ = log;
  sync_every_write_ = sync_every_write;
  backups_ = backups;
  before_run_ = ledger_.Latest();
}

}  // namespace sparsekv
