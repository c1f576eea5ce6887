// The peer that keeps all rows in RocksDB, tuned for point reads of keys that exist.
#include <rocksdb/cache.h>
#include <rocksdb/db.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/table.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <vector>

#include "bench/peers/adagrad.h"

namespace sparsekv::peers {
namespace {

void Must(const rocksdb::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

rocksdb::Options Tuned(const RocksDbOptions& given) {
  rocksdb::BlockBasedTableOptions table;
  // Of the memory, 1/4 is block cache and 5/8 is two memtables. The last 1/8 is left for indexes
  // and filters, which are fastest unpartitioned and outside the cache.
  table.block_cache = rocksdb::NewLRUCache(given.memory_bytes / 4, /*num_shard_bits=*/2);
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  table.checksum = rocksdb::kXXH3;
  table.data_block_index_type = rocksdb::BlockBasedTableOptions::kDataBlockBinaryAndHash;

  rocksdb::Options options;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  // Busy rows are rewritten all the time, so memtables are their best cache.
  options.write_buffer_size = given.memory_bytes * 5 / 16;
  options.memtable_whole_key_filtering = true;
  options.memtable_prefix_bloom_size_ratio = 0.02;
  options.inplace_update_support = true;
  options.allow_concurrent_memtable_write = false;
  options.optimize_filters_for_hits = true;
  options.compression = rocksdb::kNoCompression;
  options.level_compaction_dynamic_level_bytes = true;
  options.use_direct_reads = given.direct_reads;
  options.create_if_missing = true;
  return options;
}

class RocksDbPeer final : public Peer {
 public:
  RocksDbPeer(const Shape& shape, const RocksDbOptions& given)
      : shape_(shape),
        width_(shape.dim + 1),
        // MultiGet reads one block at a time, so direct reads need many threads to keep the disk
        // busy.
        threads_(given.direct_reads ? 8 : std::thread::hardware_concurrency()),
        directory_(given.directory),
        options_(Tuned(given)) {
    rocksdb::DB* db = nullptr;
    Must(rocksdb::DB::Open(options_, directory_, &db));
    db_.reset(db);
  }

  void Insert(uint64_t key, const float* row) override {
    inserted_.push_back(key);
    rows_.insert(rows_.end(), row, row + width_);
  }

  // Puts every row in the last level, where a read finds it soonest.
  void Finish() override {
    constexpr size_t kFileBytes = 64 << 20;
    Sort(inserted_);
    for (size_t next = 0; next < order_.size();) {
      const std::string path = directory_ + "/rows";
      rocksdb::SstFileWriter file({}, options_, nullptr, /*invalidate_page_cache=*/false,
                                  rocksdb::Env::IO_TOTAL, /*skip_filters=*/true);
      Must(file.Open(path));
      for (; next < order_.size() && file.FileSize() < kFileBytes; ++next)
        Must(file.Put(SliceOf(order_[next].first), ValueAt(order_[next].second)));
      Must(file.Finish());
      rocksdb::IngestExternalFileOptions ingestion;
      ingestion.move_files = true;
      ingestion.write_global_seqno = false;
      Must(db_->IngestExternalFile({path}, ingestion));
    }
    rows_ = std::vector<float>();
  }

  void Pull(Keys keys, float* weights) override {
    Fetch(keys);
    ForEachAppearance([&](size_t row, size_t position) {
      std::copy_n(&rows_[row * width_], shape_.dim, weights + position * shape_.dim);
    });
  }

  void Push(Keys keys, const float* gradients) override {
    Fetch(keys);
    const size_t dim = shape_.dim;
    std::vector<float> sums(distinct_.size() * dim);
    ForEachAppearance([&](size_t row, size_t position) {
      for (size_t i = 0; i < dim; ++i) sums[row * dim + i] += gradients[position * dim + i];
    });
    rocksdb::WriteBatch batch;
    for (size_t row = 0; row < distinct_.size(); ++row) {
      Descend(shape_, dim, &sums[row * dim], &rows_[row * width_]);
      Must(batch.Put(distinct_[row], ValueAt(row)));
    }
    rocksdb::WriteOptions options;
    options.disableWAL = true;
    Must(db_->Write(options, &batch));
  }

 private:
  static rocksdb::Slice SliceOf(const uint64_t& key) {
    return {reinterpret_cast<const char*>(&key), sizeof key};
  }
  rocksdb::Slice ValueAt(size_t row) const {
    return {reinterpret_cast<const char*>(&rows_[row * width_]), width_ * sizeof(float)};
  }

  void Sort(Keys keys) {
    order_.resize(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) order_[i] = {keys[i], i};
    std::ranges::sort(order_);
    for (auto& [key, position] : order_) key = __builtin_bswap64(key);
  }

  void ForEachAppearance(auto use) const {
    for (size_t i = 0, row = 0; i < order_.size(); ++i) {
      row += i > 0 && order_[i].first != order_[i - 1].first ? 1 : 0;
      use(row, order_[i].second);
    }
  }

  // Reads each distinct key once, into rows_.
  void Fetch(Keys keys) {
    Sort(keys);
    distinct_.clear();
    for (const auto& [key, position] : order_) {
      if (distinct_.empty() || distinct_.back() != SliceOf(key)) distinct_.push_back(SliceOf(key));
    }
    rows_.resize(distinct_.size() * width_);
    std::vector<std::future<void>> parts;
    parts.reserve(threads_);
    for (size_t part = 0; part < threads_; ++part) {
      parts.push_back(std::async(part == 0 ? std::launch::deferred : std::launch::async,
                                 &RocksDbPeer::FetchRange, this, distinct_.size() * part / threads_,
                                 distinct_.size() * (part + 1) / threads_));
    }
    for (std::future<void>& part : parts) part.get();
  }

  void FetchRange(size_t first, size_t end) {
    std::vector<rocksdb::PinnableSlice> values(end - first);
    std::vector<rocksdb::Status> statuses(values.size());
    db_->MultiGet({}, db_->DefaultColumnFamily(), values.size(), &distinct_[first], values.data(),
                  statuses.data(), /*sorted_input=*/true);
    for (size_t i = 0; i < values.size(); ++i) {
      Must(statuses[i]);
      std::memcpy(&rows_[(first + i) * width_], values[i].data(), width_ * sizeof(float));
    }
  }

  const Shape shape_;
  const size_t width_;
  const size_t threads_;
  const std::string directory_;
  const rocksdb::Options options_;
  std::unique_ptr<rocksdb::DB> db_;
  std::vector<uint64_t> inserted_;
  std::vector<std::pair<uint64_t, size_t>> order_;  // Big-endian keys, and their positions.
  std::vector<rocksdb::Slice> distinct_;
  std::vector<float> rows_;
};

}  // namespace

std::unique_ptr<Peer> RocksDb(const Shape& shape, const RocksDbOptions& options) {
  return std::make_unique<RocksDbPeer>(shape, options);
}

}  // namespace sparsekv::peers
