// Recovery points follow the time that a replay would take, and the disk space that they free.
#include "engine/state/replay_estimate.h"

#include "engine/engine.h"
#include "tests/support/faulty_disk.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(ReplayEstimate, CountsTheDisksTimeOnlyForKeysThatWereWritten) {
  const WorkDone start{100, 1000, {5000, std::chrono::seconds(50)}};
  const DiskReads slow_reads{6000, std::chrono::seconds(70)};
  EXPECT_NEAR(EstimateReplay(start, {101, 2000, slow_reads}, kKiB).count(), 20, 0.1);
  EXPECT_NEAR(EstimateReplay(start, {101, 1100, slow_reads}, kKiB).count(), 2, 0.1);
  EXPECT_NEAR(EstimateReplay(start, {101, 1000, slow_reads}, kKiB).count(), 0, 0.1);
  EXPECT_GT(EstimateReplay(start, start, 6 * kGiB), LongestReplay(2 * kGiB));
  EXPECT_LT(EstimateReplay(start, start, 6 * kGiB), LongestReplay(64 * kGiB));
}

TEST(DiskSpace, ComesBackAfterAShrinkAndAfterADrop) {
  constexpr uint32_t kDim = 256;
  constexpr size_t kRows = 30'000;
  const TempDir dir;
  const auto store = Must(Engine::Open({dir / "data", 16 * kMiB}, {UnsyncedFiles()}));
  VariableSpec spec = PlainSgd(kDim);
  spec.expiry = Idle{1};
  const auto push = [&](const SparseVariable& emb, size_t rows) {
    for (Key first = 0; first < rows; first += 1000)
      Must(emb.Push(KeyRange(first, 1000), Floats(size_t{1000} * kDim, 1)));
  };
  // Counts the files that only the recovery point still has.
  const auto rows_on_disk = [&] {
    std::map<Path, uint64_t> sizes;
    std::error_code error;
    for (std::filesystem::recursive_directory_iterator file(dir / "data", error), end; file != end;
         file.increment(error)) {
      const uint64_t size = file->file_size(error);
      if (!error && file->path().extension() == ".sst") sizes[file->path().filename()] = size;
    }
    if (sizes.empty()) return UINT64_MAX;  // A directory went away during the walk.
    uint64_t bytes = 0;
    for (const auto& [name, size] : sizes) bytes += size;
    return bytes / (kDim * sizeof(float));
  };
  // What is left of this one is too large to return to memory.
  const SparseVariable emb = Must(store->CreateSparse("emb", spec));
  push(emb, 2 * kRows);
  Must(emb.Shrink());
  push(emb, kRows / 2);
  push(Must(store->CreateSparse("other", spec)), kRows);
  Must(store->MakeRecoveryPoint());
  ASSERT_GT(Must(store->Stats()).disk_bytes, kRows * 5 / 2 * kDim * sizeof(float));

  Must(emb.Shrink());
  ASSERT_EQ(Must(emb.Size()), kRows / 2);
  // A merge may start before the last tombstones are on disk. Up to a quarter of the rows there may
  // then be erased ones, and each row has a header.
  const auto most_for = [](size_t live_rows) { return live_rows * 3 / 2; };
  EXPECT_TRUE(Eventually([&] { return rows_on_disk() < most_for(kRows + kRows / 2); }));
  Must(store->Drop("other"));
  EXPECT_TRUE(Eventually([&] { return rows_on_disk() < most_for(kRows / 2); }));
  EXPECT_TRUE(Pull(*store, "emb", KeyRange(0, kRows / 2)) == Floats(kRows / 2 * kDim, -2));
}

}  // namespace
}  // namespace sparsekv
