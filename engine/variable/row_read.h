// Reads of one variable.
#pragma once

#include "engine/variable/catalog.h"

namespace sparsekv {

// Changes that lie over a variable's table. The erasures come first.
struct Patch {
  std::shared_ptr<Table> erased;
  std::shared_ptr<Table> changed;
};

Status ReadRows(const Variable& variable, const ReadOp& op, RequestSize& size,
                const Patch* patch = nullptr);

// The cursor is done at the end of this store's share of the keys.
StatusOr<ScanBatch> ScanRows(const Variable& variable, std::span<const std::string> columns,
                             ScanCursor& cursor);

}  // namespace sparsekv
