// Reads and scans one variable's rows, as the columns that the caller asks for.
#pragma once

#include "engine/variable/catalog.h"

namespace sparsekv {

// Changes that are not yet merged into a variable's table; see SaveFollower. A key that is in both
// tables was erased and then written again.
struct Patch {
  std::shared_ptr<Table> erased;
  std::shared_ptr<Table> changed;
};

Status ReadRows(const Variable& variable, const ReadOp& op, RequestSize& size,
                const Patch* patch = nullptr);

// Sets cursor.done at the end of the keys that this server owns.
StatusOr<ScanBatch> ScanRows(const Variable& variable, std::span<const std::string> columns,
                             ScanCursor& cursor);

}  // namespace sparsekv
