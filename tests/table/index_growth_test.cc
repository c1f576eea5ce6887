// An index that is too large to rebuild at once.
#include "table/record_set.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

Entry EntryOf(Key key) { return {key, static_cast<uint32_t>(HashKey(key)), 0}; }

TEST(IndexGrowth, LosesNoKeyWhileRecordsComeAndGo) {
  MemoryPool pool(kGiB, /*strict=*/true);
  Arena arena(pool, sizeof(Row));
  Index index(pool, /*stagger=*/0);
  std::mt19937_64 random(Seed());
  const auto check_all = [&] {
    for (uint32_t number = 0; number < arena.size(); ++number) {
      const Key key = arena[number].key;
      const auto is_it = [&](uint32_t other) { return arena[other].key == key; };
      ASSERT_EQ(index.buckets().Find(EntryOf(key).hash, is_it), number);
    }
  };

  size_t pieces = 0;
  size_t successors = 0;
  for (Key key = 0; arena.size() < 150'000; ++key) {
    const size_t capacity = index.capacity();
    const uint32_t buckets = index.buckets().count();
    ASSERT_TRUE(arena.Grow(arena.size() + 1) && index.Grow(arena.size() + 1, arena));
    ASSERT_GT(index.capacity(), arena.size());
    ASSERT_LE(index.capacity(), size_t{index.buckets().count()} * Bucket::kSlots * 82 / 100);
    if (index.buckets().count() != buckets) {
      ++successors;
      ASSERT_NO_FATAL_FAILURE(check_all());
    } else if (index.capacity() != capacity) {
      ++pieces;
    }
    const uint32_t number = arena.Append();
    arena[number].key = key;
    index.buckets().Insert(EntryOf(key).hash, number);
    if (random() % 4 != 0) continue;
    const uint32_t removed = random() % arena.size();
    index.Remove(removed, arena);
    arena[removed].key = arena[arena.size() - 1].key;
    arena.RemoveLast();
  }
  check_all();
  EXPECT_GT(successors, 10);
  EXPECT_GT(pieces, 10);
}

TEST(IndexGrowth, FreesAHalfBuiltSuccessorOnceRowsStopComing) {
  MemoryPool pool(kGiB, /*strict=*/true);
  RecordSet records(pool, sizeof(Row), /*stagger=*/0);
  ASSERT_TRUE(records.Grow(200'000));
  for (size_t before = 0; records.bytes() < before + 2 * kBlockBytes || before == 0;) {
    before = records.bytes();
    ASSERT_TRUE(records.Grow(records.size() + 1));
    const Key key = records.size();
    records[records.Insert(EntryOf(key).hash)].key = key;
  }
  const size_t with_both = records.bytes();
  for (int i = 0; i < 20; ++i) records.Shrink(records.size());
  EXPECT_LT(records.bytes(), with_both - kMiB);
  for (Key key = 0; key < records.size(); ++key) ASSERT_EQ(records.Find(EntryOf(key)), key);
}

}  // namespace
}  // namespace sparsekv
