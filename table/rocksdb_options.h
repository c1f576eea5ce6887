// How RocksDB is configured and opened for spilled rows.
#pragma once

#include <memory>

#include "base/files.h"

namespace rocksdb {
class DB;
struct Options;
}  // namespace rocksdb

namespace sparsekv {

// Sets the options that Compactor and IndexCache leave open. Every option whose default differs
// between releases is set.
void TuneRocksDb(rocksdb::Options& options);

StatusOr<std::unique_ptr<rocksdb::DB>> OpenRocksDb(const rocksdb::Options& options,
                                                   const Path& directory, bool read_only);

}  // namespace sparsekv
