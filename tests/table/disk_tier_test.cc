// The RocksDB tier on its own: merges, damaged files, purges, and scans for changes.
#include "table/disk_tier.h"

#include <rocksdb/db.h>

#include <filesystem>
#include <map>
#include <set>

#include "table/merge_plan.h"
#include "table/rocksdb_options.h"
#include "tests/support/faulty_disk.h"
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

class DiskTiers : public testing::Test {
 protected:
  std::unique_ptr<DiskTier> Open(size_t memory_bytes = 16 * kMiB) {
    return Must(DiskTier::Open(faults_.files(), dir_.path(), memory_bytes, pool_,
                               /*direct_reads=*/false, errors_));
  }

  static size_t CountRows(DiskTier& disk, DiskTable table = kTable, uint32_t since = 0) {
    size_t found = 0;
    Must(disk.Scan(table, {.since = since}, [&](const Row&) { return ++found != 0; }));
    return found;
  }

  // Adds the keys as eviction does, to each of the tables.
  static Status Evict(DiskTier& disk, Keys keys, uint32_t epoch, uint8_t flags = 0,
                      std::initializer_list<DiskTable> tables = {kTable}) {
    std::ranges::sort(keys, {}, HashKey);
    Records rows = ZeroRows(keys);
    return disk.AddRun(1, [&](size_t, SortedFile& file) {
      for (const DiskTable table : tables) {
        for (size_t i = 0; i < rows.size(); ++i) {
          rows[i].epoch = epoch;
          rows[i].flags = flags;
          RETURN_IF_ERROR(file.Append(table, rows[i]));
        }
      }
      return OkStatus();
    });
  }

  std::set<Path> TableFiles() const {
    std::set<Path> files;
    for (const auto& entry : std::filesystem::directory_iterator(dir_.path())) {
      if (entry.path().extension() == ".sst") files.insert(entry);
    }
    return files;
  }

  const TempDir dir_;
  FaultyDisk faults_{dir_.path()};
  MemoryPool pool_{64 * kMiB, /*strict=*/false};
  BackgroundErrors errors_;
};

TEST_F(DiskTiers, KeepTheLatestOfEachRowThroughMerges) {
  const auto disk = Open();
  std::mt19937_64 random(Seed());
  std::map<Key, uint32_t> epochs;
  const Keys all = KeyRange(0, 20'000);
  for (uint32_t epoch = 1; epoch <= Rounds(200, 2000); ++epoch) {
    // Runs of a few keys are narrow, and so sink through the levels.
    Keys keys;
    std::ranges::sample(all, std::back_inserter(keys), 1 << random() % 11, random);
    const bool erases = random() % 4 == 0;
    Must(Evict(*disk, keys, epoch, erases ? Row::kAbsent : 0));
    for (const Key key : keys) erases ? void(epochs.erase(key)) : void(epochs[key] = epoch);
    if (epoch % 20 != 0) continue;

    Records read(kTable.sizes.full_bytes);
    Must(disk->Read(kTable, all, read));
    std::map<Key, uint32_t> found;
    for (size_t i = 0; i < all.size(); ++i) {
      if (read[i].present()) found[all[i]] = read[i].epoch;
    }
    ASSERT_TRUE(found == epochs);
    const uint32_t since = epoch - random() % 20;
    ASSERT_EQ(CountRows(*disk, kTable, since),
              std::ranges::count_if(epochs, [&](auto row) { return row.second >= since; }));
  }
  EXPECT_THAT(errors_.List(), testing::IsEmpty());
  EXPECT_TRUE(Eventually([&] { return TableFiles().size() < 20; }));
}

TEST_F(DiskTiers, ReadOnlyTheFilesWithChangesForAnIncrement) {
  const auto disk = Open();
  Must(Evict(*disk, KeyRange(0, 10'000), 1));
  const Path old_file = TableFiles().begin()->filename();
  Must(Evict(*disk, KeyRange(0, 100), 2));
  Must(Evict(*disk, KeyRange(0, 30), 0, Row::kAbsent));
  faults_.Intercept([&](const FaultyDisk::Call& call) {
    return call.path.filename() == old_file ? FaultyDisk::Fault::kIoError
                                            : FaultyDisk::Fault::kNone;
  });
  EXPECT_EQ(CountRows(*disk, kTable, /*since=*/2), 70);
  EXPECT_FALSE(disk->Scan(kTable, {.since = 1}, [](const Row&) { return true; }).ok());
  faults_.Intercept([](const FaultyDisk::Call&) { return FaultyDisk::Fault::kNone; });
}

TEST_F(DiskTiers, FreeTheSpaceOfErasedRowsAndOfPurgedTables) {
  constexpr DiskTable kOther{2, kTable.sizes};
  const auto disk = Open();
  Must(Evict(*disk, KeyRange(0, 10'000), 1, 0, {kTable, kOther}));
  const uint64_t full = disk->file_bytes();
  disk->Purge(kOther.id);
  ASSERT_TRUE(Eventually([&] { return disk->file_bytes() < full * 55 / 100; }));
  Must(Evict(*disk, KeyRange(0, 4000), 0, Row::kAbsent));
  ASSERT_TRUE(Eventually([&] { return disk->file_bytes() < full * 31 / 100; }));
  EXPECT_EQ(CountRows(*disk), 6000);
  EXPECT_EQ(CountRows(*disk, kOther), 0);
}

TEST_F(DiskTiers, FreeTheSpaceOfErasedRowsOnceAPurgeMakesThemAQuarter) {
  constexpr DiskTable kOther{2, kTable.sizes};
  const auto disk = Open();
  Must(Evict(*disk, KeyRange(0, 10'000), 1, 0, {kTable, kOther}));
  const uint64_t full = disk->file_bytes();
  Must(Evict(*disk, KeyRange(0, 4000), 0, Row::kAbsent));
  ASSERT_EQ(CountRows(*disk), 6000);
  ASSERT_GT(disk->file_bytes(), full);
  disk->Purge(kOther.id);
  EXPECT_TRUE(Eventually([&] { return disk->file_bytes() < full * 31 / 100; }));
  EXPECT_EQ(CountRows(*disk), 6000);
}

TEST_F(DiskTiers, DropNothingWhenAMergeMeetsDamage) {
  const auto disk = Open();
  Keys keys = KeyRange(0, 3000);
  std::ranges::sort(keys, {}, HashKey);
  for (size_t first = 0; first < keys.size(); first += 1000)
    Must(disk->Ingest(kTable, ZeroRows(std::span(keys).subspan(first, 1000))));
  const std::set<Path> files = TableFiles();
  ASSERT_EQ(files.size(), 3);
  const Path second = *std::next(files.begin());
  const std::string sound = ReadFile(second);
  WriteFile(second, std::string(sound).replace(100, 4, "flip"));

  // This run spans all three files, and is large enough to be drained into them.
  Keys outer(keys.begin(), keys.begin() + 1000);
  outer.insert(outer.end(), keys.end() - 1000, keys.end());
  Must(Evict(*disk, outer, 1));
  ASSERT_TRUE(Eventually([&] { return !errors_.List().empty(); }));
  EXPECT_THAT(errors_.List()[0].message, testing::HasSubstr(second.filename()));
  WriteFile(second, sound);
  ASSERT_TRUE(Eventually([&] { return !errors_.List()[0].ongoing; }));
  EXPECT_EQ(TableFiles().size(), 1);
  EXPECT_EQ(CountRows(*disk), keys.size());
}

TEST_F(DiskTiers, RefuseNewRunsOnlyWhileTooManyCannotBeMerged) {
  const auto disk = Open();
  // A merge's files have plain numbers for names.
  faults_.Intercept([](const FaultyDisk::Call& call) {
    const bool merging = call.name == "create" && call.path.filename().native().starts_with('0');
    return merging ? FaultyDisk::Fault::kNoSpace : FaultyDisk::Fault::kNone;
  });
  for (uint32_t run = 0; run <= kMaxRuns; ++run) Must(Evict(*disk, KeyRange(0, 100), run));
  EXPECT_ERROR(Evict(*disk, KeyRange(0, 200), 99), kResourceExhausted, "No space left");
  EXPECT_EQ(CountRows(*disk), 100);
  faults_.Intercept([](const FaultyDisk::Call&) { return FaultyDisk::Fault::kNone; });
  Must(Evict(*disk, KeyRange(0, 200), 99));
  EXPECT_EQ(CountRows(*disk), 200);
}

TEST_F(DiskTiers, MakeASoundCheckpointAndFreeSpaceAfterTheirManifestHasFailed) {
  constexpr DiskTable kOther{2, kTable.sizes};
  const auto disk = Open();
  Must(Evict(*disk, KeyRange(0, 100), 1));
  Must(Evict(*disk, KeyRange(0, 100), 1, 0, {kOther}));
  faults_.Intercept([](const FaultyDisk::Call& call) {
    const bool fails = call.name == "append" && call.path.native().starts_with("MANIFEST");
    return fails ? FaultyDisk::Fault::kNoSpace : FaultyDisk::Fault::kNone;
  });
  for (int attempt = 0; attempt < 3; ++attempt) ASSERT_FALSE(Evict(*disk, Keys{100}, 2).ok());
  faults_.Intercept([](const FaultyDisk::Call&) { return FaultyDisk::Fault::kNone; });

  Must(disk->Checkpoint(dir_.path() / "copy"));
  const auto copy = Must(DiskTier::Open(Files(), dir_.path() / "copy", kMiB, pool_,
                                        /*direct_reads=*/false, errors_));
  EXPECT_EQ(CountRows(*copy), 100);
  disk->Purge(kOther.id);
  EXPECT_TRUE(Eventually([&] { return TableFiles().size() == 1; }));
}

TEST_F(DiskTiers, AddAllOfARunOrNoneWhicheverReadFails) {
  constexpr size_t kRows = 8000;  // More than the two ends of a file that are read beforehand.
  size_t failures = 0;
  for (bool reached = true; reached; ++failures) {
    const DiskTable table{static_cast<TableId>(failures), kTable.sizes};
    const auto disk = Open();
    size_t reads = 0;
    faults_.Intercept([&](const FaultyDisk::Call& call) {
      const bool fails =
          call.name == "read" && call.path.native().starts_with("new-") && reads++ == failures;
      return fails ? FaultyDisk::Fault::kIoError : FaultyDisk::Fault::kNone;
    });
    const Status added = Evict(*disk, KeyRange(0, kRows), 1, 0, {table});
    faults_.Intercept([](const FaultyDisk::Call&) { return FaultyDisk::Fault::kNone; });
    ASSERT_EQ(CountRows(*disk, table), added.ok() ? kRows : 0);
    reached = reads > failures;
  }
  EXPECT_GT(failures, 3);
}

TEST_F(DiskTiers, TakeOverTheLevelsOfAnEarlierRelease) {
  {
    rocksdb::Options options;
    options.create_if_missing = true;
    options.level_compaction_dynamic_level_bytes = true;
    const auto db = Must(OpenRocksDb(options, dir_.path(), /*read_only=*/false));
    // The first of these goes to level 6, and the others stay in level 0.
    for (uint32_t epoch = 1; epoch <= 3; ++epoch) {
      Records rows = ZeroRows(KeyRange(0, 3000 / epoch));
      for (size_t i = 0; i < rows.size(); ++i) {
        rows[i].epoch = epoch;
        Must(FromRocksDb(db->Put({}, DiskKey(kTable.id, HashKey(rows[i].key)).bytes(),
                                 {reinterpret_cast<char*>(&rows[i]), rows.record_bytes()})));
      }
      Must(FromRocksDb(epoch == 1 ? db->CompactRange({}, nullptr, nullptr) : db->Flush({})));
    }
  }
  const auto disk = Open();
  for (uint32_t run = 0; run < 3 * kMaxRuns; ++run) {
    ASSERT_EQ(CountRows(*disk), 3000 + 10 * run);
    ASSERT_EQ(CountRows(*disk, kTable, /*since=*/3), 1000 + 10 * run);
    Must(Evict(*disk, KeyRange(3000 + 10 * run, 10), 4));
  }
  EXPECT_THAT(errors_.List(), testing::IsEmpty());
}

TEST_F(DiskTiers, FitTheirIndexesToASmallerBudget) {
  const Keys keys = KeyRange(0, 60'000);
  Must(Open()->Ingest(kTable, ZeroRows(keys)));
  EXPECT_EQ(pool_.used(), 0);
  const Path whole = *TableFiles().begin();

  constexpr size_t kMemory = 32 * kKiB;
  auto disk = Open(kMemory);
  EXPECT_EQ(pool_.used(), kMemory);
  Must(Evict(*disk, Keys{0}, 1));
  ASSERT_TRUE(Eventually([&] { return !exists(whole); }));
  Records read(kTable.sizes.full_bytes);
  Must(disk->Read(kTable, keys, read));
  for (size_t i = 0; i < keys.size(); ++i) ASSERT_TRUE(read[i].present() && read[i].key == i);
  disk.reset();
  EXPECT_EQ(pool_.used(), 0);
}

TEST_F(DiskTiers, KeepRowsGoneThatWerePurgedUnderAnIdThatWasUsedAgain) {
  Must(Open()->Ingest(kTable, ZeroRows(KeyRange(0, 100))));
  {
    // Purges the table as version 1 did, with a range deletion that no compaction has applied yet.
    rocksdb::Options options;
    options.num_levels = kLevels;
    options.max_bytes_for_level_multiplier = 1;
    const auto db = Must(OpenRocksDb(options, dir_.path(), /*read_only=*/false));
    Must(FromRocksDb(db->DeleteRange({}, db->DefaultColumnFamily(), std::string{0, 0, 0, 1},
                                     std::string{0, 0, 0, 2})));
    Must(FromRocksDb(db->Flush({})));
  }
  const auto disk = Open();
  EXPECT_GT(disk->FirstUnusedId(), kTable.id);
  Must(disk->Ingest(kTable, ZeroRows(KeyRange(90, 20))));
  ASSERT_EQ(CountRows(*disk), 110);
  Must(disk->DropPurgedRowsUnder(kTable.id, [] { return OkStatus(); }));
  EXPECT_EQ(CountRows(*disk), 20);
}

TEST_F(DiskTiers, MakeALoadWaitForMerges) {
  constexpr size_t kFiles = 150;
  constexpr size_t kRows = 500;
  const auto disk = Open();
  for (size_t file = 0; file < kFiles; ++file) {
    Must(disk->Ingest(kTable, ZeroRows(KeyRange(file * kRows, kRows))));
    // Allows for the inputs that a merge has yet to delete.
    ASSERT_LE(TableFiles().size(), 2 * kMaxRuns);
  }

  EXPECT_EQ(CountRows(*disk), kFiles * kRows);
}

}  // namespace
}  // namespace sparsekv
