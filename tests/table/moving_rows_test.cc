// Reads and scans of a table whose rows move meanwhile: between the two record sets, to disk, and
// back into memory.
#include <set>

#include "engine/engine.h"
#include "engine/variable/bulk_rows.h"
#include "tests/support/faulty_disk.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

constexpr RecordSizes kSizes{sizeof(Row) + 16, sizeof(Row) + 4};

void Put(Table& table, const Keys& keys, RowKind row_kind, float value) {
  Must(PutRows(table, keys, [&](size_t, std::byte* payload) {
    std::fill_n(reinterpret_cast<float*>(payload), 4, value);
    return row_kind;
  }));
}

TEST(MovingRows, AreListedThoughTheyChangeRecordSets) {
  const auto tiers = Must(Tiers::Open({.memory_bytes = 16 * kMiB, .files = Files(), .shards = 1}));
  const auto table = tiers->NewTable(kSizes);
  const Keys keys = KeyRange(0, 5000);
  Put(*table, keys, RowKind::kShort, 0);
  std::set<Key> listed;
  // The first pause comes after the empty wide set has been walked.
  table->shards()[0]->ListKeys([&](Key key) { listed.insert(key); },
                               [&] { Put(*table, keys, RowKind::kFull, 1); });
  EXPECT_EQ(listed.size(), keys.size());
}

TEST(MovingRows, AreFoundThoughAPrefetchHoldsThem) {
  const auto tiers = Must(Tiers::Open({.memory_bytes = 16 * kMiB, .files = Files(), .shards = 1}));
  const auto table = tiers->NewTable(kSizes);
  // So many that the search reports some of them before it has walked all.
  const Keys keys = KeyRange(0, 20'000);
  Put(*table, keys, RowKind::kShort, 0);
  const KeyBatch batch = Must(KeyBatch::Group(keys, tiers->routes()));
  std::set<Key> found;
  Must(table->FindKeys([](const Row&) { return true; },
                       [&](std::span<const Key> some) {
                         found.insert(some.begin(), some.end());
                         return table->Hold(batch, PinFor::kRead);
                       }));
  EXPECT_EQ(found.size(), keys.size());
}

TEST(MovingRows, AScanThatIsGivenUpReturnsItsMemory) {
  const auto tiers = Must(Tiers::Open({.memory_bytes = 16 * kMiB, .files = Files(), .shards = 1}));
  const auto table = tiers->NewTable(kSizes);
  Put(*table, KeyRange(0, 1000), RowKind::kFull, 0);
  const size_t used = tiers->pool().used();
  Records rows(kSizes.full_bytes);
  Must(table->Scan(0, 50, rows));
  table->DropIdleListings();
  EXPECT_GT(tiers->pool().used(), used);
  table->DropIdleListings();
  EXPECT_EQ(tiers->pool().used(), used);
}

TEST(MovingRows, AreScannedOnceInOrderWithTheirLatestValues) {
  constexpr size_t kRows = 2000;
  const TempDir dir;
  const auto tiers = Must(Tiers::Open({.memory_bytes = 16 * kMiB,
                                       .directory = dir / "rows",
                                       .files = UnsyncedFiles(),
                                       .shards = 2,
                                       .max_resident_rows = 400}));
  const auto table = tiers->NewTable(kSizes);
  for (Key first = 0; first < kRows; first += 100)
    Put(*table, KeyRange(first, 100), RowKind::kFull, 0);
  ASSERT_TRUE(table->spilled());

  // A scan that is given up leaves its listing behind, which lacks the keys that come later.
  Records rows(kSizes.full_bytes);
  Must(table->Scan(0, 50, rows));
  Put(*table, KeyRange(kRows, 100), RowKind::kFull, 0);

  std::mt19937_64 random(Seed());
  Floats latest(kRows + 100);
  std::vector<uint64_t> hashes;
  for (std::optional<uint64_t> next = 0; next;) {
    rows.Resize(0);
    next = Must(table->Scan(*next, 50, rows));
    ASSERT_LE(rows.size(), 50);
    for (size_t i = 0; i < rows.size(); ++i) {
      const Key key = rows[i].key;
      hashes.push_back(HashKey(key));
      ASSERT_EQ(LoadUnaligned<float>(rows[i].payload()), latest.at(key)) << key;
    }
    const Keys changed = KeyRange(random() % kRows, 100);
    const auto value = static_cast<float>(hashes.size());
    for (const Key key : changed) latest[key] = value;
    Put(*table, changed, random() % 2 == 0 ? RowKind::kFull : RowKind::kShort, value);
    // The scan need not see a change whose row is evicted during the very call.
    ASSERT_TRUE(Eventually([&] { return table->stats().records <= 368; }));
  }
  EXPECT_EQ(hashes.size(), latest.size());
  EXPECT_EQ(std::ranges::adjacent_find(hashes, std::greater_equal()), hashes.end());
}

TEST(MovingRows, StayRightWhileTheirTableSpillsAndReturns) {
  constexpr size_t kRows = 1000;
  const TempDir dir;
  const auto store = Must(Engine::Open({dir / "data", 16 * kMiB, Durability::kNone},
                                       {.files = UnsyncedFiles(), .max_resident_rows = 2000}));
  const SparseVariable emb = Must(store->CreateSparse("emb", PlainSgd(1)));
  Must(emb.Assign(KeyRange(0, kRows), Floats(kRows, 1)));
  const auto stats = [&] { return Must(store->Stats("emb")).variables[0]; };
  Key unknown = 2 * kRows;
  std::chrono::steady_clock::time_point next_probe;
  const auto has_spilled = [&] {
    // Each probe leaves an absent key in memory, and a flood of those would keep the table out.
    if (std::chrono::steady_clock::now() < next_probe) return true;
    next_probe = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
    const uint64_t lookups = stats().disk_lookups;
    Pull(*store, "emb", {++unknown});
    return stats().disk_lookups != lookups;
  };

  std::atomic<bool> done = false;
  Floats expected(kRows, 1);
  const auto spill_and_return = [&] {
    for (size_t round = 0; round < Rounds(3, 30); ++round) {
      const SparseVariable crowd = Must(store->CreateSparse("crowd", PlainSgd(1)));
      Key first = 0;
      EXPECT_TRUE(Eventually([&] {
        first += 500;
        for (int i = 0; i < UINT8_MAX; ++i) Must(crowd.Push(KeyRange(first, 500), Floats(500, 1)));
        return stats().rows_in_memory < kRows - 50;
      }));
      Must(store->Drop("crowd"));
      EXPECT_TRUE(Eventually([&] { return !has_spilled(); }));
    }
    done = true;
  };
  const auto train = [&] {
    for (std::mt19937_64 random(Seed()); !done;) {
      const Key key = random() % kRows;
      ASSERT_EQ(Pull(*store, "emb", {key})[0], expected[key]);
      Must(emb.Push(Keys{key}, Floats{-1}));
      ++expected[key];
      const Keys passing{kRows + random() % 20};
      Must(emb.Push(passing, Floats{1}));
      ASSERT_EQ(Pull(*store, "emb", passing)[0], -1);
      Must(emb.Erase(passing));
      size_t scanned = 0;
      Must(emb.Scan([&](auto keys, auto) { return scanned += keys.size(), OkStatus(); }));
      ASSERT_EQ(scanned, kRows);
    }
  };
  InThreads(2, [&](size_t thread) { thread == 0 ? spill_and_return() : train(); });
  EXPECT_EQ(Pull(*store, "emb", KeyRange(0, kRows)), expected);
  Must(store->SaveAll(dir / "save"));
  EXPECT_EQ(ImageOfSave(dir / "save"), Image(*store));
}

}  // namespace
}  // namespace sparsekv
