#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace rocksdb {
struct Options;
}

namespace sparsekv {

// Roughly what the database holds. Its owner keeps it up to date, and it outlives the options.
struct DiskLoad {
  std::atomic<uint64_t> keys = 0;
  std::atomic<uint64_t> bytes = 0;
};

// Tunes RocksDB for point reads of incompressible rows within `memory_bytes`. Every option whose
// default differs between releases is set.
void TuneRocksDb(size_t memory_bytes, const DiskLoad& load, rocksdb::Options& options);

}  // namespace sparsekv
