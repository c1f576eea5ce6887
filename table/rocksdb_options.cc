#include "table/rocksdb_options.h"

#include <rocksdb/db.h>
#include <rocksdb/file_checksum.h>
#include <rocksdb/options.h>
#include <rocksdb/version.h>

#include <algorithm>

#include "base/hash.h"
#include "base/system_limits.h"

namespace sparsekv {
namespace {

// Without a logger RocksDB writes an ever-growing LOG file. Its errors reach us as statuses.
class SilentLogger : public rocksdb::Logger {
 public:
  SilentLogger() : Logger(rocksdb::InfoLogLevel::HEADER_LEVEL) {}
  using Logger::Logv;
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
};

// Checksums each table file as it is written, so that a recovery point need not read it again.
class FileChecksum : public rocksdb::FileChecksumGenerator {
 public:
  void Update(const char* data, size_t size) override { checksum_.Add(AsBytes({data, size})); }
  void Finalize() override {}
  std::string GetChecksum() const override {
    return std::string(AsText(BytesOf(checksum_.value())));
  }
  const char* Name() const override { return "XXH3"; }

 private:
  Checksum checksum_;
};

class FileChecksumFactory : public rocksdb::FileChecksumGenFactory {
 public:
  std::unique_ptr<rocksdb::FileChecksumGenerator> CreateFileChecksumGenerator(
      const rocksdb::FileChecksumGenContext& /*context*/) override {
    return std::make_unique<FileChecksum>();
  }
  const char* Name() const override { return "SparsekvFileChecksums"; }
};

}  // namespace

void TuneRocksDb(rocksdb::Options& options) {
  options.compression = rocksdb::kNoCompression;
  options.compaction_readahead_size = 0;
  options.max_manifest_file_size = 16 * kMiB;
  options.max_open_files = static_cast<int>(std::min<uint64_t>(MaxRocksDbFiles(), 1 << 20));
  // Each shard of RocksDB's table cache keeps at least one file open, so a low limit needs few
  // shards.
  options.table_cache_numshardbits = options.max_open_files >= 1024 ? 6 : 2;

  options.create_if_missing = true;
  options.paranoid_checks = true;
  options.avoid_flush_during_shutdown = true;
  options.allow_fallocate = false;
  options.db_host_id.clear();  // Otherwise each file would record the host's name.
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  options.info_log = std::make_shared<SilentLogger>();
  options.file_checksum_gen_factory = std::make_shared<FileChecksumFactory>();
}

StatusOr<std::unique_ptr<rocksdb::DB>> OpenRocksDb(const rocksdb::Options& options,
                                                   const Path& directory, bool read_only) {
#if ROCKSDB_MAJOR >= 10
  std::unique_ptr<rocksdb::DB> db;
#else
  rocksdb::DB* db = nullptr;
#endif
  RETURN_IF_ERROR(FromRocksDb(read_only ? rocksdb::DB::OpenForReadOnly(options, directory, &db)
                                        : rocksdb::DB::Open(options, directory, &db)));
  return std::unique_ptr<rocksdb::DB>(std::move(db));  // NOLINT(performance-move-const-arg)
}

}  // namespace sparsekv
