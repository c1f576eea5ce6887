#include "table/disk_tier.h"

#include <rocksdb/convenience.h>
#include <rocksdb/db.h>
#include <rocksdb/env.h>
#include <rocksdb/file_system.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/utilities/checkpoint.h>
#include <rocksdb/version.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <set>

#include "base/interrupt.h"
#include "base/mutex.h"
#include "base/threads.h"
#include "table/disk_key.h"
#include "table/partition.h"
#include "table/purge_filter.h"
#include "table/rocksdb_options.h"
#include "table/rocksdb_writer.h"

namespace sparsekv {
namespace {

// Reads within one MultiGet are serial, so the disk's queue depth comes from these threads.
constexpr size_t kReadThreads = 8;
constexpr size_t kKeysPerMultiGet = 64;
constexpr std::chrono::seconds kPurgeRetryInterval{10};

// Returns each key's hash and index, sorted by hash, which is the order on disk.
template <typename KeyAt>
std::vector<std::pair<uint64_t, size_t>> SortByHash(size_t count, const KeyAt& key_at) {
  std::vector<std::pair<uint64_t, size_t>> order(count);
  for (size_t i = 0; i < count; ++i) order[i] = {HashKey(key_at(i)), i};
  std::sort(order.begin(), order.end());
  return order;
}

rocksdb::Slice ValueOf(const Row& row, RecordSizes sizes) {
  return {reinterpret_cast<const char*>(&row), sizes.BytesOf(row)};
}

Status CopyValue(rocksdb::Slice value, RecordSizes sizes, Row& out) {
  CopyRecord(out, sizes.full_bytes, value.data(), value.size());
  out.flags &= Row::kShortKinds;
  if (value.size() == sizes.BytesOf(out)) return OkStatus();
  return DataLoss("a row on disk has {} bytes, not {}", value.size(), sizes.BytesOf(out));
}

// RocksDB 7.8 aborts if the check for its log archive fails with an I/O error. This database never
// has an archive, so answer without touching the disk.
class WithoutArchive : public rocksdb::FileSystemWrapper {
 public:
  using FileSystemWrapper::FileSystemWrapper;
  const char* Name() const override { return "SparsekvWithoutArchive"; }
  rocksdb::IOStatus FileExists(const std::string& path, const rocksdb::IOOptions& options,
                               rocksdb::IODebugContext* debug) override {
    return path.ends_with("/archive") ? rocksdb::IOStatus::NotFound()
                                      : target()->FileExists(path, options, debug);
  }
};

class RocksDbTier final : public DiskTier {
 public:
  RocksDbTier(const Files& files, Path directory, size_t memory_bytes, bool direct_reads,
              BackgroundErrors& errors)
      : files_(files),
        directory_(std::move(directory)),
        env_(rocksdb::NewCompositeEnv(std::make_shared<WithoutArchive>(files.system()))),
        errors_(errors),
        writer_(errors) {
    TuneRocksDb(memory_bytes, usage_, options_);
    options_.use_direct_reads = direct_reads;
    purged_.Install(options_);
    options_.env = env_.get();
    options_.listeners.push_back(writer_.listener());
  }

  ~RocksDbTier() override {
    closing_ = true;
    if (db_) db_->DisableManualCompaction();
  }

  Status Open() {
#if ROCKSDB_MAJOR >= 10
    const rocksdb::Status status = rocksdb::DB::Open(options_, directory_, &db_);
#else
    rocksdb::DB* db = nullptr;
    const rocksdb::Status status = rocksdb::DB::Open(options_, directory_, &db);
    db_.reset(db);
#endif
    if (status.ok()) UpdateUsage();
    return FromRocksDb(status);
  }

  Status Read(DiskTable table, std::span<const Key> keys, Records& out) override {
    out.Resize(keys.size());
    const auto order = SortByHash(keys.size(), [&](size_t i) { return keys[i]; });
    std::vector<Status> results(DivideRoundingUp(keys.size(), kKeysPerMultiGet));
    RETURN_IF_ERROR(CheckInterrupt());
    readers_.ParallelFor(results.size(), [&](size_t piece) {
      const auto rest = std::span(order).subspan(piece * kKeysPerMultiGet);
      results[piece] = ReadSorted(table, rest.first(std::min(rest.size(), kKeysPerMultiGet)), out);
    });
    for (const Status& result : results) RETURN_IF_ERROR(result);
    return OkStatus();
  }

  Status Write(DiskTable table, const Records& records) override {
    rocksdb::WriteBatch batch(records.bytes() + 32 * records.size());
    for (const auto& [hash, i] :
         SortByHash(records.size(), [&](size_t i) { return records[i].key; })) {
      const DiskKey key(table.id, hash);
      RETURN_IF_ERROR(FromRocksDb(records[i].present()
                                      ? batch.Put(key.bytes(), ValueOf(records[i], table.sizes))
                                      : batch.Delete(key.bytes())));
    }
    UpdateUsage();
    return writer_.Write(*db_, batch);
  }

  Status Ingest(DiskTable table, const Records& records) override {
    if (records.empty()) return OkStatus();

    writer_.WaitForRoomAtLevel0(*db_);
    const Path path = directory_ / fmt::format("ingest-{}", ingested_++);
    Status status = WriteSortedFile(table, records, path);
    if (status.ok()) {
      rocksdb::IngestExternalFileOptions options;
      options.move_files = true;
      options.allow_blocking_flush = false;
      options.write_global_seqno = false;
      options.verify_checksums_before_ingest = true;
      const MutexLock lock(ingest_mutex_);
      status = FromRocksDb(db_->IngestExternalFile({path}, options));
    }
    UpdateUsage();
    if (!status.ok()) files_.Remove(path).IgnoreError();
    return status;
  }

  Status Scan(DiskTable table, uint64_t first_hash, const View& view,
              absl::FunctionRef<bool(const Row&)> visit) override {
    const DiskKey end(table.id + 1, 0);
    const rocksdb::Slice bound = end.bytes();
    const std::unique_ptr<rocksdb::Iterator> rows = NewIterator(view, &bound);
    Records aligned(table.sizes.full_bytes);
    aligned.Resize(1);
    for (rows->Seek(DiskKey(table.id, first_hash).bytes()); rows->Valid(); rows->Next()) {
      RETURN_IF_ERROR(CopyValue(rows->value(), table.sizes, aligned[0]));
      if (!visit(aligned[0])) break;
    }
    return FromRocksDb(rows->status());
  }

  View TakeView() override {
    return {db_->GetSnapshot(),
            [this](const rocksdb::Snapshot* view) { db_->ReleaseSnapshot(view); }};
  }

  void Purge(TableId table) override {
    purged_.Add(table);
    {
      const MutexLock lock(purge_mutex_);
      unfinished_purges_.insert(table);
    }
    purger_.Wake();
  }

  void FinishPurges() override {
    const MutexLock one_at_a_time(finishing_mutex_);
    MutexLock lock(purge_mutex_);
    const std::set<TableId> tables = unfinished_purges_;
    lock.unlock();
    for (const TableId table : tables) {
      const Status status = closing_ ? absl::CancelledError("") : RemoveRows(table);
      if (absl::IsCancelled(status)) return;
      errors_.Note(BackgroundTask::kCleanup, status);
      const MutexLock again(purge_mutex_);
      if (status.ok()) unfinished_purges_.erase(table);
    }
  }

  void PurgeAllBut(std::span<const TableId> kept) override {
    const std::unique_ptr<rocksdb::Iterator> rows = NewIterator(nullptr, nullptr);
    for (rows->SeekToFirst(); rows->Valid();) {
      const TableId table = DiskKey::TableOf(rows->key().data());
      if (std::ranges::find(kept, table) == kept.end()) Purge(table);
      rows->Seek(DiskKey(table + 1, 0).bytes());
    }
    if (!rows->status().ok()) errors_.Note(BackgroundTask::kCleanup, FromRocksDb(rows->status()));
  }

  TableId FirstUnusedId() const override {
    std::vector<rocksdb::LiveFileMetaData> files;
    db_->GetLiveFilesMetaData(&files);
    TableId unused = 0;
    for (const auto& file : files)
      unused = std::max(unused, DiskKey::TableOf(file.largestkey.data()) + 1);
    return unused;
  }

  Status DropPurgedRowsUnder(TableId table, absl::FunctionRef<Status()> advanced) override {
    const DiskKey first(table, 0);
    const DiskKey last(table, UINT64_MAX);
    const rocksdb::Range range(first.bytes(), last.bytes());
    rocksdb::TablePropertiesCollection files;
    RETURN_IF_ERROR(FromRocksDb(
        db_->GetPropertiesOfTablesInRange(db_->DefaultColumnFamily(), &range, 1, &files)));
    const auto has_purge = [](const auto& file) { return file.second->num_range_deletions != 0; };
    if (std::ranges::none_of(files, has_purge)) return OkStatus();
    // Most range deletions cover other tables. Counting the keys with and without them shows
    // whether this table is affected, and unlike rewriting needs no disk space.
    ASSIGN_OR_RETURN(const uint64_t stored, CountKeys(table, /*with_deleted=*/true, advanced));
    ASSIGN_OR_RETURN(const uint64_t live, CountKeys(table, /*with_deleted=*/false, advanced));
    if (stored == live) return OkStatus();
    // Compacts a few files at a time, so as to report progress between them.
    const uint64_t pieces = files.size() / 8 + 1;
    const uint64_t hashes_per_piece = UINT64_MAX / pieces;
    for (uint64_t i = 1; i <= pieces; ++i) {
      RETURN_IF_ERROR(Compact(table, (i - 1) * hashes_per_piece,
                              i == pieces ? UINT64_MAX : i * hashes_per_piece));
      RETURN_IF_ERROR(advanced());
    }
    return OkStatus();
  }

  Status Flush() override { return writer_.Flush(*db_); }

  StatusOr<std::vector<StoredFile>> Checkpoint(const Path& directory) override {
    ASSIGN_OR_RETURN(const auto no_writes, writer_.FlushAndHold(*db_));
    rocksdb::Checkpoint* created = nullptr;
    RETURN_IF_ERROR(FromRocksDb(rocksdb::Checkpoint::Create(db_.get(), &created)));
    const std::unique_ptr<rocksdb::Checkpoint> checkpoint(created);
    // A checkpoint waits until RocksDB has deleted its obsolete files, and 7.8 can miss the last
    // wake-up. This pair of calls wakes every waiter. At worst it cancels a compaction that only
    // frees disk space.
    const Periodic nudge(std::chrono::seconds(2), [this] {
      db_->DisableManualCompaction();
      db_->EnableManualCompaction();
    });
    // The size argument keeps the checkpoint from flushing again. A flush waits for compactions,
    // which on a full disk never succeed.
    RETURN_IF_ERROR(
        FromRocksDb(checkpoint->CreateCheckpoint(directory, /*log_size_for_flush=*/UINT64_MAX)));
    return Inventory(directory);
  }

  uint64_t file_bytes() const override {
    return Property(*db_, rocksdb::DB::Properties::kTotalSstFilesSize);
  }
  uint64_t memory_bytes() const override {
    return Property(*db_, rocksdb::DB::Properties::kSizeAllMemTables) +
           Property(*db_, rocksdb::DB::Properties::kBlockCacheUsage);
  }

 private:
  // Use this for every iterator that reads rows. Before RocksDB 8.7, an iterator that heeds range
  // deletions can skip a file that it cannot read, and report no error. So this one ignores them.
  // Only version 1 of the data directory has any; see DropPurgedRowsUnder.
  std::unique_ptr<rocksdb::Iterator> NewIterator(const View& view, const rocksdb::Slice* end) {
    rocksdb::ReadOptions options;
    options.ignore_range_deletions = true;
    options.snapshot = view.get();
    options.fill_cache = false;
    options.iterate_upper_bound = end;
    return std::unique_ptr<rocksdb::Iterator>(db_->NewIterator(options));
  }

  // `with_deleted` includes the keys that a range deletion covers. Without it, RocksDB may pass
  // over a file that it cannot read, so the count may be too low.
  StatusOr<uint64_t> CountKeys(TableId table, bool with_deleted,
                               absl::FunctionRef<Status()> advanced) {
    const DiskKey end_key(table + 1, 0);
    const rocksdb::Slice end = end_key.bytes();
    rocksdb::ReadOptions options;
    options.ignore_range_deletions = with_deleted;
    options.fill_cache = false;
    options.iterate_upper_bound = &end;
    const std::unique_ptr<rocksdb::Iterator> rows(db_->NewIterator(options));
    uint64_t count = 0;
    for (rows->Seek(DiskKey(table, 0).bytes()); rows->Valid(); rows->Next()) {
      if (++count % 4096 == 0) RETURN_IF_ERROR(advanced());
    }
    RETURN_IF_ERROR(FromRocksDb(rows->status()));
    return count;
  }

  Status RemoveRows(TableId table) {
    const DiskKey first(table, 0);
    const DiskKey last(table, UINT64_MAX);
    const std::array<rocksdb::Slice, 2> range{first.bytes(), last.bytes()};
    // Deleting whole files comes first, since it makes room on a full disk.
    const Status deleted = FromRocksDb(
        rocksdb::DeleteFilesInRange(db_.get(), db_->DefaultColumnFamily(), &range[0], &range[1]));
    // Without this, the compaction would flush by itself, and wait for ever if that flush failed.
    RETURN_IF_ERROR(Flush());
    RETURN_IF_ERROR(Compact(table));
    return deleted;
  }

  // Returns Cancelled if a checkpoint or the destructor interrupts the compaction.
  Status Compact(TableId table, uint64_t first_hash = 0, uint64_t last_hash = UINT64_MAX) {
    const DiskKey first(table, first_hash);
    const DiskKey last(table, last_hash);
    const std::array<rocksdb::Slice, 2> bounds{first.bytes(), last.bytes()};
    rocksdb::CompactRangeOptions options;
    options.exclusive_manual_compaction = false;
    options.allow_write_stall = true;
    options.bottommost_level_compaction = rocksdb::BottommostLevelCompaction::kForceOptimized;
    const MutexLock lock(ingest_mutex_);
    const rocksdb::Status status = db_->CompactRange(options, &bounds[0], &bounds[1]);
    return status.IsManualCompactionPaused() ? absl::CancelledError("") : FromRocksDb(status);
  }

  void UpdateUsage() {
    usage_.keys = Property(*db_, rocksdb::DB::Properties::kEstimateNumKeys);
    usage_.bytes = file_bytes();
  }

  Status ReadSorted(DiskTable table, std::span<const std::pair<uint64_t, size_t>> order,
                    Records& out) {
    std::vector<DiskKey> keys;
    std::vector<rocksdb::Slice> slices;
    keys.reserve(order.size());
    slices.reserve(order.size());
    for (const auto& [hash, i] : order)
      slices.emplace_back(keys.emplace_back(table.id, hash).bytes());
    std::vector<rocksdb::PinnableSlice> values(order.size());
    std::vector<rocksdb::Status> statuses(order.size());
    db_->MultiGet({}, db_->DefaultColumnFamily(), order.size(), slices.data(), values.data(),
                  statuses.data(), /*sorted_input=*/true);
    for (size_t i = 0; i < order.size(); ++i) {
      Row& row = out[order[i].second];
      row.flags = Row::kAbsent;
      if (statuses[i].IsNotFound()) continue;
      RETURN_IF_ERROR(FromRocksDb(statuses[i]));
      RETURN_IF_ERROR(CopyValue(values[i], table.sizes, row));
    }
    return OkStatus();
  }

  Status WriteSortedFile(DiskTable table, const Records& records, const Path& path) const {
    rocksdb::SstFileWriter writer({}, options_, nullptr, /*invalidate_page_cache=*/false);
    RETURN_IF_ERROR(FromRocksDb(writer.Open(path)));
    for (const auto& [hash, i] :
         SortByHash(records.size(), [&](size_t i) { return records[i].key; })) {
      RETURN_IF_ERROR(FromRocksDb(
          writer.Put(DiskKey(table.id, hash).bytes(), ValueOf(records[i], table.sizes))));
    }
    return FromRocksDb(writer.Finish());
  }

  // Lists a checkpoint's files. It reads only those whose checksums RocksDB does not already have.
  StatusOr<std::vector<StoredFile>> Inventory(const Path& directory) const {
    std::vector<rocksdb::LiveFileMetaData> live;
    db_->GetLiveFilesMetaData(&live);
    std::map<std::string, uint64_t> known;
    for (const rocksdb::LiveFileMetaData& file : live) {
      if (file.file_checksum.size() != sizeof(uint64_t)) continue;
      known[file.relative_filename] = LoadUnaligned<uint64_t>(file.file_checksum.data());
    }
    ASSIGN_OR_RETURN(const auto names, files_.List(directory));
    std::vector<StoredFile> stored;
    for (const std::string& name : names) {
      ASSIGN_OR_RETURN(const auto file, files_.Open(directory / name));
      ASSIGN_OR_RETURN(const uint64_t checksum,
                       known.contains(name) ? known[name] : files_.ChecksumOf(directory / name));
      stored.push_back({name, file->size(), checksum});
    }
    return stored;
  }

  const Files files_;
  const Path directory_;
  const std::unique_ptr<rocksdb::Env> env_;
  BackgroundErrors& errors_;
  RocksDbWriter writer_;
  DiskUsage usage_;
  PurgeFilter purged_;
  rocksdb::Options options_;
  std::unique_ptr<rocksdb::DB> db_;

  // Keeps ingestion apart from manual compaction, which RocksDB cannot overlap before 7.10.
  Mutex ingest_mutex_;
  std::atomic<uint64_t> ingested_ = 0;
  std::atomic<bool> closing_ = false;
  ThreadPool readers_{kReadThreads, 4 * kReadThreads};
  Mutex finishing_mutex_;  // Lets one FinishPurges run at a time.
  Mutex purge_mutex_;
  std::set<TableId> unfinished_purges_ ABSL_GUARDED_BY(purge_mutex_);
  Periodic purger_{kPurgeRetryInterval, [this] { FinishPurges(); }};
};

}  // namespace

StatusOr<std::unique_ptr<DiskTier>> DiskTier::Open(const Files& files, const Path& directory,
                                                   size_t memory_bytes, bool direct_reads,
                                                   BackgroundErrors& errors) {
  auto tier = std::make_unique<RocksDbTier>(files, directory, memory_bytes, direct_reads, errors);
  RETURN_IF_ERROR(tier->Open());
  return tier;
}

}  // namespace sparsekv
