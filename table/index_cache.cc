#include "table/index_cache.h"

#include <rocksdb/cache.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/options.h>
#include <rocksdb/table.h>
#include <rocksdb/version.h>
#if ROCKSDB_MAJOR >= 8
#include <rocksdb/advanced_cache.h>
#endif

#include <algorithm>
#include <bit>

namespace sparsekv {
namespace {

constexpr int kFilterBitsPerKey = 10;
constexpr double kDataBytesPerIndexByte = 180;
// Room for the files that a merge is about to put in place of others.
constexpr double kSlack = 1.15;

class Filters : public rocksdb::FilterPolicy {
 public:
  explicit Filters(const IndexCache& cache) : cache_(cache) {}

  const char* Name() const override { return bloom_->Name(); }
  const char* CompatibilityName() const override { return bloom_->CompatibilityName(); }
  rocksdb::FilterBitsReader* GetFilterBitsReader(const rocksdb::Slice& contents) const override {
    return bloom_->GetFilterBitsReader(contents);
  }
  rocksdb::FilterBitsBuilder* GetBuilderWithContext(
      const rocksdb::FilterBuildingContext& context) const override {
    if (context.level_at_creation == kBottomLevel && !cache_.filters_bottom()) return nullptr;
    return bloom_->GetBuilderWithContext(context);
  }

 private:
  const std::unique_ptr<const FilterPolicy> bloom_{
      rocksdb::NewBloomFilterPolicy(kFilterBitsPerKey)};
  const IndexCache& cache_;
};

// Builds each file in the layout that the cache asks for. Either factory reads both layouts.
class EitherLayout final : public rocksdb::TableFactory {
 public:
  EitherLayout(const IndexCache& cache, rocksdb::BlockBasedTableOptions options)
      : cache_(cache), whole_(rocksdb::NewBlockBasedTableFactory(options)) {
    options.index_type = rocksdb::BlockBasedTableOptions::kTwoLevelIndexSearch;
    options.partition_filters = true;
    in_pieces_.reset(rocksdb::NewBlockBasedTableFactory(options));
  }

  const char* Name() const override { return kBlockBasedTableName(); }
  const Customizable* Inner() const override { return in_pieces_.get(); }
  bool IsDeleteRangeSupported() const override { return true; }
#if ROCKSDB_MAJOR * 100 + ROCKSDB_MINOR >= 908
  std::unique_ptr<TableFactory> Clone() const override {
    return std::make_unique<EitherLayout>(*this);
  }
#endif

  using TableFactory::NewTableReader;
  rocksdb::Status NewTableReader(const rocksdb::ReadOptions& read,
                                 const rocksdb::TableReaderOptions& options,
                                 std::unique_ptr<rocksdb::RandomAccessFileReader>&& file,
                                 uint64_t bytes, std::unique_ptr<rocksdb::TableReader>* reader,
                                 bool prefetch) const override {
    return in_pieces_->NewTableReader(read, options, std::move(file), bytes, reader, prefetch);
  }
  rocksdb::TableBuilder* NewTableBuilder(const rocksdb::TableBuilderOptions& options,
                                         rocksdb::WritableFileWriter* file) const override {
    return (cache_.keeps_whole() ? whole_ : in_pieces_)->NewTableBuilder(options, file);
  }

 private:
  const IndexCache& cache_;
  std::shared_ptr<TableFactory> whole_;
  std::shared_ptr<TableFactory> in_pieces_;
};

}  // namespace

IndexCache::IndexCache(size_t own_bytes, MemoryPool& pool) : own_bytes_(own_bytes), pool_(pool) {
  rocksdb::LRUCacheOptions options;
  options.capacity = own_bytes;
  // A whole filter may take a MiB, so small shards would fill unevenly.
  options.num_shard_bits = std::min(static_cast<int>(std::bit_width(own_bytes / (64 * kMiB))), 4);
  // The few data blocks that enter the cache must not push out filters and indexes.
  options.high_pri_pool_ratio = 0.95;
  cache_ = rocksdb::NewLRUCache(options);
}

IndexCache::~IndexCache() { pool_.Refund(borrowed_bytes_); }

void IndexCache::Install(rocksdb::Options& options) const {
  rocksdb::BlockBasedTableOptions table;
  table.block_cache = cache_;
  table.format_version = 5;
  table.checksum = rocksdb::kXXH3;
  table.block_size = 4 * kKiB;
  table.block_restart_interval = 4;
  table.filter_policy = std::make_shared<Filters>(*this);
  table.optimize_filters_for_memory = false;
  table.metadata_block_size = 4 * kKiB;
  table.cache_index_and_filter_blocks = true;
  table.cache_index_and_filter_blocks_with_high_priority = true;
  table.pin_top_level_index_and_filter = true;
  options.table_factory = std::make_shared<EitherLayout>(*this, table);
}

void IndexCache::Update(std::span<const DiskFile> files) {
  const double bytes_per_row = BytesPerRow(files);
  double needed = 0;
  double bottom_filters = 0;
  for (const DiskFile& file : files) {
    const auto bytes = static_cast<double>(file.bytes);
    const double rows = file.entries != 0    ? static_cast<double>(file.entries)
                        : bytes_per_row != 0 ? bytes / bytes_per_row
                                             : 0;
    needed += bytes / kDataBytesPerIndexByte;
    (file.level == kBottomLevel ? bottom_filters : needed) += rows * kFilterBitsPerKey / 8;
  }
  filters_bottom_ = needed + bottom_filters < static_cast<double>(own_bytes_) / 2;
  const auto wanted = static_cast<size_t>(kSlack * needed);
  keeps_whole_ = wanted < most_bytes();

  const MutexLock lock(mutex_);
  const size_t capacity = std::clamp(wanted, own_bytes_, most_bytes());
  cache_->SetCapacity(capacity);
  pool_.Refund(std::exchange(borrowed_bytes_, capacity - own_bytes_));
  pool_.Charge(borrowed_bytes_);
}

size_t IndexCache::own_bytes_used() const { return std::min(cache_->GetUsage(), own_bytes_); }

uint64_t WholeIndexBytes(const rocksdb::TableProperties& file) {
  return file.index_partitions == 0 ? file.index_size + file.filter_size : 0;
}

}  // namespace sparsekv
