// Copies whole rows into and out of a table, bypassing the accessor and the log. Only one thread
// may be writing to the table.
#pragma once

#include "sparsekv/operations.h"
#include "table/table.h"

namespace sparsekv {

// Sets every byte of the payload of keys[position], and returns its row kind. It may return kAbsent
// only for a key that has no row.
using RowFiller = absl::FunctionRef<RowKind(size_t position, std::byte* payload)>;

// `over_disk_rows` is TableWrite::Prepare's `overwrite_disk_rows`.
Status PutRows(Table& table, std::span<const Key> keys, RowFiller fill,
               bool over_disk_rows = false);
Status EraseRows(Table& table, std::span<const Key> keys, bool over_disk_rows = false);
// Both work in slices of this many keys.
size_t KeysPerSlice(const Table& table);
// Writes one slice, or without `fill`, erases it. Others may use the table meanwhile, if
// `take_turn` keeps the rules of Table::TakeTurn.
Status WriteSlice(Table& table, std::span<const Key> keys, const RowFiller* fill,
                  bool over_disk_rows, absl::FunctionRef<StatusOr<uint64_t>()> take_turn);

// Whether this many full and other rows will not fit in memory. IngestRows is then several times
// faster than inserting and evicting them.
bool ShouldIngest(const Table& table, double full, double others);
// Like PutRows, but writes straight to disk. See Table::Ingest.
Status IngestRows(Table& table, std::span<const Key> keys, RowFiller fill);

// Returns the next few megabytes of rows, waiting keys included, and advances `cursor`. See
// Store::Scan.
StatusOr<Records> NextRows(Table& table, ScanCursor& cursor);
std::vector<Key> KeysOf(const Records& rows);

}  // namespace sparsekv
