#include "table/disk_tier.h"

#include <absl/cleanup/cleanup.h>
#include <rocksdb/convenience.h>
#include <rocksdb/db.h>
#include <rocksdb/env.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/utilities/checkpoint.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <set>

#include "base/logging.h"
#include "base/mutex.h"
#include "base/threads.h"
#include "table/change_index.h"
#include "table/compactor.h"
#include "table/disk_reader.h"
#include "table/index_cache.h"
#include "table/purge_filter.h"
#include "table/rocksdb_files.h"
#include "table/rocksdb_options.h"

namespace sparsekv {
namespace {

constexpr std::chrono::seconds kUpkeepInterval{10};
constexpr size_t kLeastFileBytes = 4 * kMiB;
constexpr size_t kMostFilesPerRun = 8;

// The file is created by its first row, since RocksDB refuses empty ones.
class NewFile final : public SortedFile {
 public:
  NewFile(const rocksdb::Options& options, Path path, bool with_filter)
      : writer_({}, options, nullptr, /*invalidate_page_cache=*/false, rocksdb::Env::IO_TOTAL,
                /*skip_filters=*/!with_filter),
        path_(std::move(path)) {}

  Status Append(DiskTable table, const Row& row) override {
    if (!std::exchange(created_, true)) RETURN_IF_ERROR(FromRocksDb(writer_.Open(path_)));
    const DiskKey key(table.id, HashKey(row.key));
    const rocksdb::Slice value(reinterpret_cast<const char*>(&row), table.sizes.BytesOf(row));
    return FromRocksDb(row.present() ? writer_.Put(key.bytes(), value)
                                     : writer_.Delete(key.bytes()));
  }
  Status Finish() { return created_ ? FromRocksDb(writer_.Finish(&info_)) : OkStatus(); }

  bool created() const { return created_; }
  uint64_t bytes() const { return info_.file_size; }
  const Path& path() const { return path_; }

 private:
  rocksdb::SstFileWriter writer_;
  const Path path_;
  bool created_ = false;
  rocksdb::ExternalSstFileInfo info_;
};

class RocksDbTier final : public DiskTier {
 public:
  RocksDbTier(const Files& files, Path directory, size_t memory_bytes, MemoryPool& pool,
              bool direct_reads, BackgroundErrors& errors)
      : files_(files),
        directory_(std::move(directory)),
        env_(NewRocksDbEnv(files, directory_)),
        errors_(errors),
        compactor_(errors),
        indexes_(memory_bytes, pool) {
    TuneRocksDb(options_);
    indexes_.Install(options_);
    options_.use_direct_reads = direct_reads;
    options_.env = env_.get();
    compactor_.Install(options_);
    purged_.Install(options_);
    InstallChangeIndex(options_);
  }

  ~RocksDbTier() override { compactor_.Stop(); }

  Status Open() {
    ASSIGN_OR_RETURN(db_, OpenRocksDb(options_, directory_, /*read_only=*/false));
    compactor_.Attach(*db_);
    indexes_.Update(ListFiles(*db_));
    FindFilesToSplit();
    upkeep_.emplace(kUpkeepInterval, [this] { KeepUp(); });
    return OkStatus();
  }

  Status Read(DiskTable table, std::span<const Key> keys, Records& out) override {
    return reader_.Read(*db_, table, keys, out);
  }
  DiskReads reads() const override { return reader_.reads(); }
  Status InParallel(size_t count, absl::FunctionRef<Status(size_t)> task) override {
    return reader_.InParallel(count, task);
  }

  Status AddRun(size_t files, absl::FunctionRef<Status(size_t, SortedFile&)> fill) override {
    return AddFiles(files, Source::kEviction, fill);
  }

  Status Ingest(DiskTable table, const Records& records) override {
    if (records.empty()) return OkStatus();
    const auto order = SortByHash(records.size(), [&](size_t i) { return records[i].key; });
    const auto overlaps = [&](const DiskFile& file) {
      return file.first <= PositionOf(table.id, order.back().hash) &&
             file.last >= PositionOf(table.id, order.front().hash);
    };
    // A file that overlaps no other goes to the bottom level.
    const bool with_filter =
        indexes_.filters_bottom() || std::ranges::any_of(ListFiles(*db_), overlaps);
    const Source source = with_filter ? Source::kLoad : Source::kLoadWithoutFilter;
    const size_t files = FilesPerRun(records.bytes());
    return AddFiles(files, source, [&](size_t piece, SortedFile& file) {
      for (size_t i = piece * order.size() / files; i < (piece + 1) * order.size() / files; ++i)
        RETURN_IF_ERROR(file.Append(table, records[order[i].index]));
      return OkStatus();
    });
  }

  void EndIngesting() override {
    if (!replaying_) compactor_.EndLoading();
  }
  void SetReplaying(bool replaying) override {
    replaying_ = replaying;
    EndIngesting();
  }

  Status Scan(DiskTable table, const ScanOptions& scan,
              absl::FunctionRef<bool(const Row&)> visit) override {
    const DiskKey end(table.id + 1, 0);
    const rocksdb::Slice bound = end.bytes();
    rocksdb::ReadOptions options = IteratorOptions();
    options.snapshot = scan.view.get();
    options.iterate_upper_bound = &bound;
    if (scan.since != 0) {
      options.table_filter = [&](const rocksdb::TableProperties& file) {
        return MayHaveChanges(file, table.id, scan.since);
      };
    }
    const std::unique_ptr<rocksdb::Iterator> rows(db_->NewIterator(options));
    Records aligned(table.sizes.full_bytes);
    aligned.Resize(1);
    for (rows->Seek(DiskKey(table.id, scan.first_hash).bytes()); rows->Valid(); rows->Next()) {
      RETURN_IF_ERROR(CopyStoredRow(rows->value().ToStringView(), table.sizes, aligned[0]));
      if (aligned[0].epoch >= scan.since && !visit(aligned[0])) break;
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
    EndIngesting();
    upkeep_->Wake();
  }

  bool FinishPurges() override {
    const MutexLock one_at_a_time(finishing_mutex_);
    MutexLock lock(purge_mutex_);
    const std::set<TableId> tables = unfinished_purges_;
    lock.unlock();
    if (tables.empty()) return true;
    const Status status = RemoveRows(tables);
    if (absl::IsAborted(status)) return false;
    errors_.Note(BackgroundTask::kCleanup, status);
    const MutexLock again(purge_mutex_);
    std::erase_if(unfinished_purges_,
                  [&](TableId table) { return status.ok() && tables.contains(table); });
    return true;
  }

  void PurgeAllBut(std::span<const TableId> kept) override {
    const std::unique_ptr<rocksdb::Iterator> rows(db_->NewIterator(IteratorOptions()));
    for (rows->SeekToFirst(); rows->Valid();) {
      const TableId table = DiskKey::TableOf(rows->key().data());
      if (std::ranges::find(kept, table) == kept.end()) Purge(table);
      rows->Seek(DiskKey(table + 1, 0).bytes());
    }
    if (!rows->status().ok()) errors_.Note(BackgroundTask::kCleanup, FromRocksDb(rows->status()));
  }

  TableId FirstUnusedId() const override {
    TableId unused = 0;
    for (const DiskFile& file : ListFiles(*db_)) unused = std::max(unused, TableAt(file.last) + 1);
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

  StatusOr<std::vector<StoredFile>> Checkpoint(const Path& directory) override {
    RETURN_IF_ERROR(CopyFiles(directory));
    if (!CheckManifest(directory).ok()) {
      // Setting an option makes RocksDB write a new manifest.
      RETURN_IF_ERROR(FromRocksDb(db_->SetOptions({{"disable_auto_compactions", "true"}})));
      RETURN_IF_ERROR(files_.RemoveTree(directory));
      RETURN_IF_ERROR(CopyFiles(directory));
      RETURN_IF_ERROR(CheckManifest(directory));
    }
    return Inventory(directory);
  }

  uint64_t ReplacedBytes(std::span<const StoredFile> checkpoint) const override {
    std::set<std::string> live;
    for (DiskFile& file : ListFiles(*db_)) live.insert(std::move(file.name));
    uint64_t bytes = 0;
    for (const StoredFile& file : checkpoint)
      bytes += file.name.ends_with(".sst") && !live.contains(file.name) ? file.bytes : 0;
    return bytes;
  }

  uint64_t file_bytes() const override {
    uint64_t bytes = 0;
    db_->GetIntProperty(rocksdb::DB::Properties::kTotalSstFilesSize, &bytes);
    return bytes;
  }
  uint64_t memory_bytes() const override { return indexes_.own_bytes_used(); }

 private:
  enum class Source : uint8_t { kEviction, kLoad, kLoadWithoutFilter };

  // Use these for every iterator that reads rows. Before RocksDB 8.7, an iterator that heeds range
  // deletions can skip a file that it cannot read, and report no error. So ours ignore them. Only
  // version 1 of the data directory has any; see DropPurgedRowsUnder.
  static rocksdb::ReadOptions IteratorOptions() {
    rocksdb::ReadOptions options;
    options.ignore_range_deletions = true;
    options.fill_cache = false;
    return options;
  }

  Status AddFiles(size_t count, Source source,
                  absl::FunctionRef<Status(size_t, SortedFile&)> fill) {
    const bool with_filters = source != Source::kLoadWithoutFilter;
    std::deque<NewFile> files;
    for (size_t i = 0; i < count; ++i)
      files.emplace_back(options_, directory_ / fmt::format("{}{}.sst", kNewFilePrefix, made_++),
                         with_filters);
    Status status = InParallel(count, [&](size_t i) {
      RETURN_IF_ERROR(fill(i, files[i]));
      return files[i].Finish();
    });
    std::vector<std::string> paths;
    uint64_t bytes = 0;
    for (const NewFile& file : files) {
      if (file.created()) paths.push_back(file.path());
      bytes += file.bytes();
    }
    if (status.ok() && !paths.empty())
      status = compactor_.Add(paths, bytes, /*loading=*/replaying_ || source != Source::kEviction);
    for (const std::string& path : status.ok() ? std::span<std::string>() : paths)
      files_.Remove(path).IgnoreError();
    indexes_.Update(ListFiles(*db_));
    if (!has_added_.exchange(true)) upkeep_->Wake();
    return status;
  }

  // `with_deleted` includes the keys that a range deletion covers. Without it, RocksDB may pass
  // over a file that it cannot read, so the count may be too low.
  StatusOr<uint64_t> CountKeys(TableId table, bool with_deleted,
                               absl::FunctionRef<Status()> advanced) {
    const DiskKey end_key(table + 1, 0);
    const rocksdb::Slice end = end_key.bytes();
    rocksdb::ReadOptions options = IteratorOptions();
    options.ignore_range_deletions = with_deleted;
    options.iterate_upper_bound = &end;
    const std::unique_ptr<rocksdb::Iterator> rows(db_->NewIterator(options));
    uint64_t count = 0;
    for (rows->Seek(DiskKey(table, 0).bytes()); rows->Valid(); rows->Next()) {
      if (++count % 4096 == 0) RETURN_IF_ERROR(advanced());
    }
    RETURN_IF_ERROR(FromRocksDb(rows->status()));
    return count;
  }

  // Returns Aborted if a merge is in the way.
  Status RemoveRows(const std::set<TableId>& tables) {
    const absl::Cleanup allow_deletions = [&] { compactor_.AllowDeletions(); };
    // Deleting whole files comes first, since it makes room on a full disk.
    for (const TableId table : tables) {
      const DiskKey first(table, 0);
      const DiskKey last(table, UINT64_MAX);
      const std::array<rocksdb::Slice, 2> range{first.bytes(), last.bytes()};
      RETURN_IF_ERROR(FromRocksDb(rocksdb::DeleteFilesInRange(db_.get(), db_->DefaultColumnFamily(),
                                                              &range[0], &range[1])));
    }
    return compactor_.Rewrite([&](const DiskFile& file) {
      // A file's range may span a table of which it has nothing.
      return std::any_of(tables.lower_bound(TableAt(file.first)),
                         tables.upper_bound(TableAt(file.last)),
                         [&](TableId table) { return MayHaveRows(file, table); });
    });
  }

  bool MayHaveRows(const DiskFile& file, TableId table) {
    const DiskKey first(table, 0);
    const DiskKey last(table, UINT64_MAX);
    const rocksdb::Range range(first.bytes(), last.bytes());
    rocksdb::TablePropertiesCollection files;
    if (!db_->GetPropertiesOfTablesInRange(db_->DefaultColumnFamily(), &range, 1, &files).ok())
      return true;
    const auto found = files.find(directory_ / file.name);
    return found == files.end() || MayHaveChanges(*found->second, table, /*since=*/0);
  }

  // It runs before the first file is added, since RocksDB cannot overlap the two before 7.10.
  Status Compact(TableId table, uint64_t first_hash, uint64_t last_hash) {
    const DiskKey first(table, first_hash);
    const DiskKey last(table, last_hash);
    const std::array<rocksdb::Slice, 2> bounds{first.bytes(), last.bytes()};
    rocksdb::CompactRangeOptions options;
    options.allow_write_stall = true;
    options.bottommost_level_compaction = rocksdb::BottommostLevelCompaction::kForceOptimized;
    return FromRocksDb(db_->CompactRange(options, &bounds[0], &bounds[1]));
  }

  // A larger budget may have left whole indexes that this one cannot hold, so that most reads would
  // have to fetch one.
  void FindFilesToSplit() {
    rocksdb::TablePropertiesCollection files;
    if (indexes_.keeps_whole() || !db_->GetPropertiesOfAllTables(&files).ok()) return;
    uint64_t bytes = 0;
    for (const auto& [path, file] : files) {
      bytes += WholeIndexBytes(*file);
      if (WholeIndexBytes(*file) != 0) to_split_.insert(Path(path).filename());
    }
    if (bytes < indexes_.most_bytes()) to_split_.clear();
  }

  void KeepUp() {
    FinishPurges();
    indexes_.Update(ListFiles(*db_));
    if (to_split_.empty() || !has_added_ || replaying_) return;
    const Status status =
        compactor_.Rewrite([&](const DiskFile& file) { return to_split_.contains(file.name); });
    if (absl::IsAborted(status)) return;
    LogIfError(status, "reads stay slow until merges have fitted RocksDB's indexes to the budget");
    to_split_.clear();
  }

  Status CopyFiles(const Path& directory) {
    rocksdb::Checkpoint* created = nullptr;
    RETURN_IF_ERROR(FromRocksDb(rocksdb::Checkpoint::Create(db_.get(), &created)));
    const std::unique_ptr<rocksdb::Checkpoint> checkpoint(created);
    // A checkpoint waits until RocksDB has deleted its obsolete files, and 7.8 can miss the last
    // wake-up. This pair of calls wakes every waiter. At worst a merge has to start again.
    const Periodic nudge(std::chrono::seconds(2), [this] {
      db_->DisableManualCompaction();
      db_->EnableManualCompaction();
    });
    // The size argument keeps the checkpoint from flushing the memtable, which is always empty.
    return FromRocksDb(checkpoint->CreateCheckpoint(directory, /*log_size_for_flush=*/UINT64_MAX));
  }

  // After failing to write a new manifest, RocksDB 7.8 copies the broken one into checkpoints.
  Status CheckManifest(const Path& directory) const {
    rocksdb::Options options = options_;
    options.listeners.clear();
    options.create_if_missing = false;
    options.max_open_files = 20;
    options.skip_stats_update_on_db_open = true;
    ASSIGN_OR_RETURN(const auto copy, OpenRocksDb(options, directory, /*read_only=*/true));
    std::set<std::string> named;
    for (DiskFile& file : ListFiles(*copy)) named.insert(std::move(file.name));
    ASSIGN_OR_RETURN(std::vector<std::string> present, files_.List(directory));
    std::erase_if(present, [](const std::string& name) { return !name.ends_with(".sst"); });
    if (named == std::set(present.begin(), present.end())) return OkStatus();
    return IoError("{}: RocksDB's manifest does not list its files", directory.native());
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
  Compactor compactor_;
  IndexCache indexes_;
  PurgeFilter purged_;
  rocksdb::Options options_;
  std::unique_ptr<rocksdb::DB> db_;

  DiskReader reader_;
  std::atomic<uint64_t> made_ = 0;  // Numbers the new files.
  std::atomic<bool> has_added_ = false;
  std::atomic<bool> replaying_ = false;
  Mutex finishing_mutex_;  // Lets one FinishPurges run at a time.
  Mutex purge_mutex_;
  std::set<TableId> unfinished_purges_ ABSL_GUARDED_BY(purge_mutex_);
  std::set<std::string> to_split_;  // After Open, only upkeep_ uses it.
  std::optional<Periodic> upkeep_;
};

}  // namespace

size_t FilesPerRun(size_t bytes) {
  const size_t most = std::clamp<size_t>(std::thread::hardware_concurrency(), 1, kMostFilesPerRun);
  return std::clamp<size_t>(bytes / kLeastFileBytes, 1, most);
}

StatusOr<std::unique_ptr<DiskTier>> DiskTier::Open(const Files& files, const Path& directory,
                                                   size_t memory_bytes, MemoryPool& pool,
                                                   bool direct_reads, BackgroundErrors& errors) {
  auto tier =
      std::make_unique<RocksDbTier>(files, directory, memory_bytes, pool, direct_reads, errors);
  RETURN_IF_ERROR(tier->Open());
  return tier;
}

}  // namespace sparsekv
