// Whole rows in and out of a table, past the accessor and the log. Only one thread may be writing
// to the table.
#pragma once

#include "sparsekv/operations.h"
#include "table/table.h"

namespace sparsekv {

// Sets every byte of the payload of keys[position], and returns its form. That may be absent only
// for a key that has no row.
using RowFiller = absl::FunctionRef<RowKind(size_t position, std::byte* payload)>;

// For `over_disk_rows`, see TableWrite::Prepare.
Status PutRows(Table& table, std::span<const Key> keys, RowFiller fill,
               bool over_disk_rows = false);
Status EraseRows(Table& table, std::span<const Key> keys, bool over_disk_rows = false);
// The faster way for rows that will not stay in memory. See Table::Ingest.
Status IngestRows(Table& table, std::span<const Key> keys, RowFiller fill);

// The next few megabytes of rows, waiting ones included. See Store::Scan.
StatusOr<Records> NextRows(Table& table, ScanCursor& cursor);
std::vector<Key> KeysOf(const Records& rows);

}  // namespace sparsekv
