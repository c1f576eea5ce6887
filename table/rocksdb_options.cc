#include "table/rocksdb_options.h"

#include <rocksdb/cache.h>
#include <rocksdb/file_checksum.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/options.h>
#include <rocksdb/table.h>

#include <algorithm>
#include <thread>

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

// Bloom filters, except on the last level once the filters and indexes outgrow the cache. That
// level has most of the keys, and reading its filter from disk costs as much as the read that the
// filter might save.
class FiltersThatFit : public rocksdb::FilterPolicy {
 public:
  FiltersThatFit(size_t cache_bytes, const DiskUsage& usage)
      : cache_bytes_(cache_bytes), usage_(usage) {}

  const char* Name() const override { return bloom_->Name(); }
  const char* CompatibilityName() const override { return bloom_->CompatibilityName(); }
  rocksdb::FilterBitsReader* GetFilterBitsReader(const rocksdb::Slice& contents) const override {
    return bloom_->GetFilterBitsReader(contents);
  }
  rocksdb::FilterBitsBuilder* GetBuilderWithContext(
      const rocksdb::FilterBuildingContext& context) const override {
    const uint64_t wanted = usage_.keys * kBitsPerKey / 8 + usage_.bytes / kDataBytesPerIndexByte;
    return context.is_bottommost && wanted > cache_bytes_ ? nullptr
                                                          : bloom_->GetBuilderWithContext(context);
  }

 private:
  static constexpr int kBitsPerKey = 10;
  static constexpr int kDataBytesPerIndexByte = 180;

  const std::unique_ptr<const FilterPolicy> bloom_{rocksdb::NewBloomFilterPolicy(kBitsPerKey)};
  const size_t cache_bytes_;
  const DiskUsage& usage_;
};

rocksdb::BlockBasedTableOptions TableOptions(size_t cache_bytes, const DiskUsage& usage) {
  rocksdb::LRUCacheOptions cache;
  cache.capacity = cache_bytes;
  cache.num_shard_bits = 2;
  // The memory tier caches rows, so this cache is mostly for filters and indexes.
  cache.high_pri_pool_ratio = 0.95;

  rocksdb::BlockBasedTableOptions table;
  table.block_cache = rocksdb::NewLRUCache(cache);
  table.format_version = 5;
  table.checksum = rocksdb::kXXH3;
  table.block_size = 4 * kKiB;
  table.filter_policy = std::make_shared<FiltersThatFit>(cache_bytes, usage);
  table.optimize_filters_for_memory = false;
  table.index_type = rocksdb::BlockBasedTableOptions::kTwoLevelIndexSearch;
  table.partition_filters = true;
  table.metadata_block_size = 4 * kKiB;
  table.cache_index_and_filter_blocks = true;
  table.cache_index_and_filter_blocks_with_high_priority = true;
  table.pin_top_level_index_and_filter = true;
  // Pins the filters and indexes of the few small files at level 0, which every read consults.
  table.metadata_cache_options.partition_pinning = rocksdb::PinningTier::kFlushedAndSimilar;
  return table;
}

}  // namespace

void TuneRocksDb(size_t memory_bytes, const DiskUsage& usage, rocksdb::Options& options) {
  const size_t memtable_bytes = std::min(memory_bytes / 5, 128 * kMiB);
  options.write_buffer_size = memtable_bytes;
  // RocksDbWriter limits the memtables to two. RocksDB's own limit is set higher, since at that
  // limit it would refuse to retry a failed flush.
  options.max_write_buffer_number = 16;
  options.memtable_whole_key_filtering = true;
  options.memtable_prefix_bloom_size_ratio = 0.02;
  options.table_factory.reset(
      rocksdb::NewBlockBasedTableFactory(TableOptions(memory_bytes - 2 * memtable_bytes, usage)));

  options.compression = rocksdb::kNoCompression;
  options.level_compaction_dynamic_level_bytes = true;
  options.max_bytes_for_level_base = std::max(8 * memtable_bytes, 64 * kMiB);
  options.target_file_size_base = 64 * kMiB;
  options.compaction_readahead_size = 0;
  options.max_background_compactions =
      std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 1, 16);
  // Before 8.7, a failed flush can delete the output of another.
  options.max_background_flushes = 1;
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

}  // namespace sparsekv
