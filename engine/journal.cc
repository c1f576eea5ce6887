#include "engine/journal.h"

namespace sparsekv {

StatusOr<bool> Journal::Commit(const Change& change, absl::FunctionRef<Status()> check,
                               absl::FunctionRef<void()> effect) {
  std::optional<EncodedRecord> record;
  if (log_ != nullptr) record.emplace(change.origin, change.catalog_change, change.ops);

  const std::lock_guard lock(mutex_);
  ASSIGN_OR_RETURN(const bool applied, ledger_.Applied(change.origin));
  if (applied) return false;
  RETURN_IF_ERROR(check());
  const Receipt place{run_, ledger_.Latest().position + 1};
  if (record) RETURN_IF_ERROR(log_->Append(place, *record));
  ledger_.Note(place, change.origin);
  effect();
  return true;
}

StatusOr<Receipt> Journal::Acknowledge(bool sync) {
  const Receipt receipt = ledger_.Latest();
  if (log_ != nullptr && (sync || sync_every_write_)) {
    RETURN_IF_ERROR(WithContext(log_->Sync(receipt.position),
                                "the write was applied, but may not survive power loss"));
  }
  return receipt;
}

void Journal::Start(Log* log, bool sync_every_write) {
  run_ = RandomId();
  log_ = log;
  sync_every_write_ = sync_every_write;
}

}  // namespace sparsekv
