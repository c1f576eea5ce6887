// How RocksDB is configured for spilled rows.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace rocksdb {
struct Options;
}

namespace sparsekv {

// An estimate of what the database holds. The disk tier updates it, and it must outlive the
// options.
struct DiskUsage {
  std::atomic<uint64_t> keys = 0;
  std::atomic<uint64_t> bytes = 0;
};

// Tunes RocksDB for point reads of incompressible rows within `memory_bytes`. Every option whose
// default differs between releases is set.
void TuneRocksDb(size_t memory_bytes, const DiskUsage& usage, rocksdb::Options& options);

}  // namespace sparsekv
