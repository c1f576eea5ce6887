// The pieces of the memory tier: routes, key batches, the index, the arena and the pool.
#include <set>

#include "table/shard.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(Routes, GiveEachPartitionOneOwnerInOrder) {
  for (const uint32_t owners : {1, 3, 7, 1024}) {
    const Routes routes(PartitionRange(), owners);
    for (uint32_t owner = 0; owner < owners; ++owner) {
      const PartitionRange piece = PartitionRange().Piece(owner, owners);
      EXPECT_EQ(routes.OwnerOf(piece.first_hash()), owner);
      EXPECT_EQ(routes.OwnerOf(piece.last_hash()), owner);
      EXPECT_EQ(routes.OwnerOf(piece.last_hash() + 1), (owner + 1) % owners);
    }
  }
}

TEST(KeyBatch, RefusesAKeyOfAnotherServer) {
  EXPECT_ERROR(KeyBatch::Group(KeyRange(0, 100), Routes({0, 512}, 4)), kInvalidArgument,
               "owns 0 to 511");
}

TEST(KeyBatch, MergingAccountsForEveryPosition) {
  std::mt19937_64 random(1);
  Keys keys(5000);
  for (Key& key : keys) key = random() % 2000;
  KeyBatch batch = Must(KeyBatch::Group(keys, Routes(PartitionRange(), 5)));
  batch.MergeRepeats();
  std::map<Key, std::vector<uint32_t>> expected;
  std::map<Key, std::vector<uint32_t>> found;
  for (uint32_t i = 0; i < keys.size(); ++i) expected[keys[i]].push_back(i);
  for (const Entry& entry : batch.entries()) found[entry.key] = {entry.position};
  for (const Repeat& repeat : batch.repeats())
    found[batch.entries()[repeat.entry].key].push_back(repeat.position);
  EXPECT_EQ(batch.entries().size(), expected.size());
  EXPECT_EQ(found, expected);
}

// Measures a lookup's cost by the records that it looks at, and not by time.
TEST(Index, RegularKeysSpreadAndCostAsLittleAsRandomOnes) {
  constexpr size_t kCount = 1'000'000;
  std::mt19937_64 random(1);
  Keys random_keys(kCount);
  for (Key& key : random_keys) key = random();
  for (const Keys& keys : {random_keys, KeyRange(0, kCount), KeyRange(0, kCount, Key{1} << 32)}) {
    std::vector<int> partitions(kPartitions);
    MemoryPool pool(kGiB, true);
    Arena arena(pool, sizeof(Row));
    Index index(pool, 0);
    ASSERT_TRUE(arena.Grow(kCount));
    for (const Key key : keys) {
      ++partitions[PartitionOfHash(HashKey(key))];
      arena[arena.Append()].key = key;
    }
    ASSERT_TRUE(index.Grow(kCount, arena));
    EXPECT_THAT(partitions, testing::Each(testing::AllOf(testing::Gt(820), testing::Lt(1140))));
    size_t looks = 0;
    for (uint32_t i = 0; i < kCount; ++i) {
      ASSERT_EQ(index.buckets().Find(
                    HashKey(keys[i]),
                    [&](uint32_t row) { return ++looks != 0 && arena[row].key == keys[i]; }),
                i);
    }
    EXPECT_LT(looks, kCount * 1.05);
  }
}

TEST(Arena, KeepsRecordsThroughGrowthAndReturnsItsMemory) {
  for (const size_t record_bytes : {20, 84, 100'000, 196'624}) {
    MemoryPool pool(kGiB, true);
    Arena arena(pool, record_bytes);
    const size_t count = 5 * kBlockBytes / record_bytes;
    for (uint32_t i = 0; i < count; ++i) {
      ASSERT_TRUE(arena.Grow(i + 1));
      std::memset(&arena[arena.Append()], 0xff, record_bytes);
      arena[i].key = i;
    }
    for (uint32_t i = count; i-- > 0;) {
      ASSERT_EQ(Key{arena[i].key}, i);
      arena.RemoveLast();
      arena.Shrink(i);
    }
    EXPECT_EQ(pool.used(), 0);
  }
}

TEST(MemoryPool, ARefusalChangesNothing) {
  MemoryPool pool(4 * kBlockBytes, true);
  Pages pages(pool);
  ASSERT_TRUE(pages.Resize(2 * kBlockBytes));
  EXPECT_FALSE(pages.Resize(5 * kBlockBytes));
  EXPECT_EQ(pages.bytes(), 2 * kBlockBytes);
  EXPECT_EQ(pool.used(), 2 * kBlockBytes);
}

}  // namespace
}  // namespace sparsekv
