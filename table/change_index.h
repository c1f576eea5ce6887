// Notes in each of RocksDB's files when each table's rows in it last changed, so that an
// incremental save can skip the files that have nothing new.
#pragma once

#include "table/disk_tier.h"

namespace rocksdb {
struct Options;
struct TableProperties;
}  // namespace rocksdb

namespace sparsekv {

void InstallChangeIndex(rocksdb::Options& options);

// Whether the file may have a row of the table that changed in epoch `since` or later, or a
// tombstone. A row's epoch never falls, so a file that has neither hides no such row.
bool MayHaveChanges(const rocksdb::TableProperties& file, TableId table, uint32_t since);

}  // namespace sparsekv
