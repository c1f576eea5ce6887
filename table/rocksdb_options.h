#pragma once

#include <cstddef>

namespace rocksdb {
struct Options;
}

namespace sparsekv {

// Tunes RocksDB for point reads of incompressible rows within `memory_bytes`. Every option whose
// default differs between releases is set.
void TuneRocksDb(size_t memory_bytes, rocksdb::Options& options);

}  // namespace sparsekv
