// Which files are merged, checked on lists of files that are far larger than a test could write.
#include "table/merge_plan.h"

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

using DiskFiles = std::vector<DiskFile>;

constexpr DiskPosition kTableWidth = DiskPosition{1} << 64;

// Adds a run over all of table 1.
void AddRun(DiskFiles& files, int level, uint64_t bytes, uint64_t pieces = 1) {
  for (uint64_t i = 0; i < pieces; ++i) {
    const DiskPosition first = kTableWidth + i * (kTableWidth / pieces);
    files.push_back(
        {"", level, first, first + kTableWidth / pieces - 1, bytes / pieces, bytes / pieces / 100});
  }
}

std::optional<Merge> Plan(const DiskFiles& files, Levels busy = {}) {
  return PlanMerge(files, busy, /*lazy=*/false);
}

TEST(MergePlan, MergesEightLikeRunsDownOntoALargerOne) {
  DiskFiles files;
  AddRun(files, kBottomLevel, 100 * kGiB);
  AddRun(files, 124, 8 * kGiB);
  for (int level = 114; level > 107; --level) AddRun(files, level, kGiB);
  EXPECT_EQ(Plan(files), std::nullopt);
  AddRun(files, 107, kGiB);
  EXPECT_EQ(Plan(files), (Merge{107, 123}));
  EXPECT_EQ(Plan(files, Merge{119, 120}.levels()), (Merge{107, 118}));
  EXPECT_EQ(Plan(files, Merge{114, 123}.levels()), std::nullopt);
  EXPECT_EQ(PlanMerge(files, {}, /*lazy=*/true), std::nullopt);
}

TEST(MergePlan, DrainsAtHalfOfTheBottomOrAtAQuarterErased) {
  DiskFiles files;
  AddRun(files, kBottomLevel, 100 * kGiB);
  AddRun(files, 126, 40 * kGiB);
  AddRun(files, 125, 9 * kGiB);
  EXPECT_EQ(Plan(files), std::nullopt);
  AddRun(files, 124, 2 * kGiB);
  EXPECT_EQ(Plan(files), (Merge{124, kBottomLevel}));
  EXPECT_EQ(Plan(files, Levels().set(kBottomLevel)), std::nullopt);

  files.resize(1);
  AddRun(files, 126, kMiB);
  files[1].tombstones = files[0].entries / 5;
  EXPECT_EQ(Plan(files), std::nullopt);
  files[1].tombstones = files[0].entries / 4;
  EXPECT_EQ(Plan(files), (Merge{126, kBottomLevel}));
}

TEST(MergePlan, BringsAHighStackDownOnceThatIsCheap) {
  DiskFiles files;
  AddRun(files, kBottomLevel, 100 * kGiB);
  AddRun(files, 126, 8 * kGiB);
  AddRun(files, 60, kGiB);
  EXPECT_EQ(Plan(files), (Merge{60, 125}));
  AddRun(files, 59, 2 * kGiB);
  EXPECT_EQ(Plan(files), std::nullopt);
  AddRun(files, 10, kGiB);
  EXPECT_EQ(Plan(files), (Merge{10, 58}));
}

TEST(MergePlan, LeavesTheTopLevelsToNewRunsWhileItDrainsAnEarlierRelease) {
  DiskFiles files;
  AddRun(files, 6, 100 * kGiB);
  AddRun(files, 0, kMiB);
  const Merge drain{6, kBottomLevel};
  EXPECT_EQ(Plan(files), drain);
  EXPECT_EQ(Plan(files, drain.levels()), std::nullopt);
  files[0].level = kBottomLevel;
  EXPECT_EQ(Plan(files), (Merge{0, kBottomLevel - 1}));
}

TEST(MergePlan, AlwaysHasAMergeWhenNewFilesMustWait) {
  std::mt19937_64 random(Seed());
  for (int round = 0; round < 1000; ++round) {
    DiskFiles files;
    AddRun(files, kBottomLevel, uint64_t{1} << 60);
    for (Levels used; CountRuns(files) < kMaxRuns;) {
      const auto level = static_cast<int>(random() % 3 == 0 ? 0 : random() % kBottomLevel);
      if (level == 0 || !used[level]) AddRun(files, level, kKiB << random() % 40);
      used.set(level);
    }
    const std::optional<Merge> merge = PlanMerge(files, {}, /*lazy=*/round % 2 == 0);
    ASSERT_TRUE(merge && merge->output > 0);
    const auto moves = [&](const DiskFile& file) { return file.level == merge.value().top; };
    ASSERT_TRUE(std::ranges::any_of(files, moves) && merge.value().top < merge.value().output);
  }
}

TEST(MergePlan, DrainsOneSliceAtATime) {
  DiskFiles files;
  AddRun(files, kBottomLevel, 8 * kGiB, 128);
  AddRun(files, 126, 4 * kGiB, 8);
  const std::vector<DiskPosition> fences = FindFences(files);
  for (uint64_t i = 1; i < 8; ++i)
    EXPECT_TRUE(std::ranges::binary_search(fences, kTableWidth + i * (kTableWidth / 8)));
  EXPECT_FALSE(std::ranges::binary_search(fences, kTableWidth + kTableWidth / 16));

  const Merge drain{125, kBottomLevel};
  size_t slices = 0;
  for (DiskPosition from = 0;; ++slices) {
    const DiskFiles slice = NextSlice(files, drain, from);
    if (slice.empty()) break;
    ASSERT_EQ(slice.size(), 17);
    from = slice.back().last + 1;
  }
  EXPECT_EQ(slices, 8);
  AddRun(files, 125, kMiB);
  EXPECT_EQ(NextSlice(files, drain, 0).size(), files.size());
}

}  // namespace
}  // namespace sparsekv
