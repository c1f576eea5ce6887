// Reads of one variable.
#pragma once

#include "engine/catalog.h"

namespace sparsekv {

Status ReadRows(const Variable& variable, const ReadOp& op, RequestSize& size);

// The cursor is done at the end of this store's share of the keys.
StatusOr<ScanBatch> ScanRows(const Variable& variable, std::span<const std::string> columns,
                             ScanCursor& cursor);

}  // namespace sparsekv
