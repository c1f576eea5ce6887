// The log records with which a resize fills a new store. docs/formats/log.md describes them.
#pragma once

#include "engine/state/store_state.h"

namespace sparsekv {

// Takes a record for the store of one of the new shares.
using MovedRecordSink = absl::FunctionRef<Status(size_t share, const EncodedRecord& record)>;

// Both split their work among the owners in `shares`, in records of about a megabyte.
Status MoveRows(const Variable& variable, const Records& rows, const Routes& shares,
                MovedRecordSink sink);
Status MoveErasures(const Variable& variable, std::span<const Key> keys, const Routes& shares,
                    MovedRecordSink sink);

// The text of the last record, which has all that is not rows. `ledger` is from RetryLedger::Merge.
std::string EncodeMovedState(const std::map<std::string, Counters>& counters, Json ledger,
                             const ClusterRecord& cluster);

// Applies a record whose `change` has the field "moved". Throws on bad JSON, so call it inside
// CatchBadJson.
Status ReplayMoved(StoreState& state, const Json& change, const LogRecord& record);

}  // namespace sparsekv
