#include "table/disk_tier.h"

#include <filesystem>

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(DiskTier, IngestedFilesWaitForCompaction) {
  constexpr size_t kFiles = 150;
  constexpr size_t kRows = 2000;
  const TempDir dir;
  BackgroundErrors errors;
  const auto disk =
      Must(DiskTier::Open(Files(), dir.path(), 16 * kMiB, /*direct_reads=*/false, errors));
  const DiskTable table{1, {.full_bytes = sizeof(Row) + 256}};
  const auto count_files = [&] {
    return std::ranges::count(std::filesystem::directory_iterator(dir.path()), ".sst",
                              [](const auto& entry) { return entry.path().extension(); });
  };

  Records rows(table.sizes.full_bytes);
  rows.Resize(kRows);
  std::memset(static_cast<void*>(&rows[0]), 0, rows.bytes());
  for (size_t file = 0; file < kFiles; ++file) {
    for (size_t i = 0; i < kRows; ++i) rows[i].key = file * kRows + i;
    Must(disk->Ingest(table, rows));
    // 20 at level 0, a few below, and those that a compaction has yet to delete.
    ASSERT_LE(count_files(), 64);
  }

  size_t found = 0;
  Must(disk->Scan(table, 0, nullptr, [&](const Row&) { return ++found != 0; }));
  EXPECT_EQ(found, kFiles * kRows);
}

}  // namespace
}  // namespace sparsekv
