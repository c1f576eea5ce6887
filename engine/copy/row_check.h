// Lets backups compare their rows with the primary's, a few at a time. The primary logs some keys
// with a digest of their rows, and each backup checks it when it reaches that record.
#pragma once

#include "engine/state/store_state.h"

namespace sparsekv {

// The primary's side. It goes through all variables, again and again. Not thread-safe.
class RowChecker {
 public:
  explicit RowChecker(StoreState& state) : state_(state) {}

  // Logs one check. Between passes it does nothing until the store changes, or Restart is called.
  Status CheckSome();
  void Restart() { quiet_position_ = UINT64_MAX; }

 private:
  Status Check(const VariablePtr& variable);

  StoreState& state_;
  std::vector<std::string> names_;  // The variables that this pass has yet to finish.
  uint64_t next_hash_ = 0;
  // The position that the log would have if this pass's checks were its only new records.
  uint64_t quiet_position_ = UINT64_MAX;
};

// The backup's side. Returns DataLoss if its rows differ from those that the record describes.
Status CompareRows(StoreState& state, const Json& note, const LogRecord& record);

}  // namespace sparsekv
