// The RocksDB tier on its own: damaged files, purges and ingestion.
#include "table/disk_tier.h"

#include <rocksdb/db.h>
#include <rocksdb/version.h>

#include <filesystem>
#include <set>

#include "table/partition.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

constexpr DiskTable kTable{1, {.full_bytes = sizeof(Row) + 256}};

Records ZeroRows(std::span<const Key> keys) {
  Records rows(kTable.sizes.full_bytes);
  rows.Resize(keys.size());
  std::memset(static_cast<void*>(&rows[0]), 0, rows.bytes());
  for (size_t i = 0; i < keys.size(); ++i) rows[i].key = keys[i];
  return rows;
}

size_t CountRows(DiskTier& disk) {
  size_t found = 0;
  Must(disk.Scan(kTable, 0, nullptr, [&](const Row&) { return ++found != 0; }));
  return found;
}

TEST(DiskTier, ACompactionThatMeetsDamageDropsNothing) {
  const TempDir dir;
  BackgroundErrors errors;
  const auto disk = Must(DiskTier::Open(Files(), dir.path(), 16 * kMiB, false, errors));
  Keys keys = KeyRange(0, 3000);
  std::ranges::sort(keys, {}, HashKey);
  for (size_t first = 0; first < keys.size(); first += 1000)
    Must(disk->Ingest(kTable, ZeroRows(std::span(keys).subspan(first, 1000))));
  std::set<Path> files;
  for (const auto& entry : std::filesystem::directory_iterator(dir.path())) {
    if (entry.path().extension() == ".sst") files.insert(entry);
  }
  ASSERT_EQ(files.size(), 3);
  const Path second = *std::next(files.begin());
  const std::string sound = ReadFile(second);
  WriteFile(second, std::string(sound).replace(100, 4, "flip"));

  // Four files at level 0 start a compaction. Each holds the first and the last key, so the
  // compaction reads all three ingested files.
  for (int file = 0; file < 4; ++file) {
    Must(disk->Write(kTable, ZeroRows(Keys{keys.front(), keys.back()})));
    disk->Flush().IgnoreError();
  }
  ASSERT_TRUE(Eventually([&] { return !errors.List().empty(); }));
  EXPECT_THAT(errors.List()[0].message, testing::HasSubstr(second.filename()));
  WriteFile(second, sound);
  EXPECT_EQ(CountRows(*disk), keys.size());
}

TEST(DiskTier, RowsPurgedUnderAnIdThatWasUsedAgainStayGone) {
  const TempDir dir;
  BackgroundErrors errors;
  const auto open = [&] {
    return Must(DiskTier::Open(Files(), dir.path(), 16 * kMiB, false, errors));
  };
  Must(open()->Ingest(kTable, ZeroRows(KeyRange(0, 100))));
  {
    // Purges the table as version 1 did, with a range deletion that no compaction has applied yet.
    std::unique_ptr<rocksdb::DB> db;
#if ROCKSDB_MAJOR >= 10
    Must(FromRocksDb(rocksdb::DB::Open({}, dir.path(), &db)));
#else
    rocksdb::DB* opened = nullptr;
    Must(FromRocksDb(rocksdb::DB::Open({}, dir.path(), &opened)));
    db.reset(opened);
#endif
    Must(FromRocksDb(db->DeleteRange({}, db->DefaultColumnFamily(), std::string{0, 0, 0, 1},
                                     std::string{0, 0, 0, 2})));
    Must(FromRocksDb(db->Flush({})));
  }
  const auto disk = open();
  EXPECT_GT(disk->FirstUnusedId(), kTable.id);
  Must(disk->Ingest(kTable, ZeroRows(KeyRange(90, 20))));
  ASSERT_EQ(CountRows(*disk), 110);
  Must(disk->DropPurgedRowsUnder(kTable.id, [] { return OkStatus(); }));
  EXPECT_EQ(CountRows(*disk), 20);
}

TEST(DiskTier, IngestedFilesWaitForCompaction) {
  constexpr size_t kFiles = 150;
  constexpr size_t kRows = 2000;
  const TempDir dir;
  BackgroundErrors errors;
  const auto disk =
      Must(DiskTier::Open(Files(), dir.path(), 16 * kMiB, /*direct_reads=*/false, errors));
  const auto count_files = [&] {
    return std::ranges::count(std::filesystem::directory_iterator(dir.path()), ".sst",
                              [](const auto& entry) { return entry.path().extension(); });
  };

  for (size_t file = 0; file < kFiles; ++file) {
    Must(disk->Ingest(kTable, ZeroRows(KeyRange(file * kRows, kRows))));
    // Allows for 20 files at level 0, a few at lower levels, and inputs that a compaction has yet
    // to delete.
    ASSERT_LE(count_files(), 64);
  }

  EXPECT_EQ(CountRows(*disk), kFiles * kRows);
}

}  // namespace
}  // namespace sparsekv
