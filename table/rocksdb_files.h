// The file system as RocksDB sees it. It guards against two faults of RocksDB 7.8, and leaves out
// the syncs that our database does not need.
#pragma once

#include <memory>

#include "base/files.h"

namespace rocksdb {
class Env;
}

namespace sparsekv {

// The files that we write for RocksDB to ingest have names that start with this.
inline constexpr std::string_view kNewFilePrefix = "new-";

// `directory` is that of the live database.
std::unique_ptr<rocksdb::Env> NewRocksDbEnv(const Files& files, const Path& directory);

}  // namespace sparsekv
