// Writes, reads, saves and configures from several threads at once.
#include <set>

#include "engine/engine.h"
#include "tests/support/deployment.h"

namespace sparsekv {
namespace {

using testing::Each;
using Concurrency = StoreTest;
ON_EVERY_TOPOLOGY(Concurrency);

TEST_P(Concurrency, EightThreadsLoseNoPush) {
  const SparseVariable emb = Create("emb", PlainSgd(4));
  const Keys keys = KeyRange(0, 1000);
  InThreads(8, [&](size_t) {
    for (int i = 0; i < 100; ++i) Must(emb.Push(keys, Floats(4000, 1)));
  });
  EXPECT_THAT(Pull(store(), "emb", keys), Each(-800));
  const VariableStats stats = Must(store().Stats("emb")).variables[0];
  EXPECT_EQ(stats.steps, 800);
  EXPECT_EQ(stats.disk_lookups > 50'000, GetParam().resident_rows != 0) << stats.disk_lookups;
}

// Each writing thread has keys of its own, so it always knows what their rows must hold.
TEST_P(Concurrency, OwnersSeeTheirOwnWritesWhileOthersReadAndSave) {
  constexpr size_t kOwners = 3;
  const SparseVariable emb = Create("emb", PlainSgd(8));
  std::atomic<size_t> finished = 0;
  InThreads(kOwners + 2, [&](size_t thread) {
    std::mt19937_64 random(Seed() + thread);
    while (thread >= kOwners && finished < kOwners) {
      if (thread == kOwners) Must(store().SaveAll(save_, {.incremental = true}));
      const Floats rows = Pull(store(), "emb", KeyRange(random() % 900, 100));
      for (size_t i = 0; i < rows.size(); ++i) EXPECT_EQ(rows[i], rows[i / 8 * 8]) << "a torn row";
    }
    if (thread >= kOwners) return;
    const std::shared_ptr<void> on_exit(nullptr, [&](void*) { ++finished; });
    std::map<Key, float> expected;
    for (size_t round = 0; round < Rounds(600, 10'000); ++round) {
      const Keys keys = KeyRange(thread + kOwners * (random() % 300), 1 + random() % 30, kOwners);
      const bool erase = random() % 4 == 0;
      Must(erase ? emb.Erase(keys) : emb.Push(keys, Floats(8 * keys.size(), 1)));
      for (const Key key : keys) expected[key] = erase ? 0 : expected[key] - 1;
      const Key key = thread + kOwners * (random() % 300);
      ASSERT_THAT(Pull(store(), "emb", {key}), Each(expected[key]));
    }
  });
  Must(store().SaveAll(save_, {.incremental = true}));
  EXPECT_EQ(ImageOfSave(save_), Image(store()));
}

TEST_P(Concurrency, ASaveShowsOneInstantOfEachServer) {
  const SparseVariable emb = Create("emb", PlainSgd(4));
  const Keys keys = KeyRange(0, 2000);
  const Routes servers(PartitionRange(), std::max<size_t>(GetParam().servers, 1));
  std::atomic<int> acknowledged = 0;
  std::atomic<bool> saving = true;
  InThreads(5, [&](size_t thread) {
    while (thread != 0 && saving) {
      Must(emb.Add(keys, Floats(8000, 1)));
      ++acknowledged;
    }
    if (thread != 0) return;
    const std::shared_ptr<void> on_exit(nullptr, [&](void*) { saving = false; });
    for (size_t round = 0; round < Rounds(6, 100); ++round) {
      const int earlier = acknowledged;
      ASSERT_TRUE(Eventually([&] { return acknowledged > earlier; }));
      const int before = acknowledged;
      Must(store().SaveAll(save_, {.incremental = round % 3 != 0}));
      const Rows rows = ImageOfSave(save_)["emb"].rows;
      ASSERT_EQ(rows.size(), keys.size());
      std::map<uint32_t, std::set<float>> counts;
      for (const auto& [key, row] : rows) {
        for (size_t i = 0; i < 4; ++i)
          counts[servers.OwnerOf(HashKey(key))].insert(LoadUnaligned<float>(&row[4 * i]));
      }
      for (const auto& [server, values] : counts)
        EXPECT_THAT(values, testing::ElementsAre(testing::Ge(before)));
    }
  });
}

TEST_P(Concurrency, NoWriteIsLostToAChangeOfOptimizer) {
  const SparseVariable emb = Create("emb", PlainSgd(2));
  const Keys keys = KeyRange(0, 300);
  std::atomic<bool> changing = true;
  std::atomic<int> adds = 0;
  InThreads(3, [&](size_t thread) {
    for (; thread != 0 && changing; ++adds) Must(emb.Add(keys, Floats(600, 1)));
    if (thread != 0) return;
    const std::shared_ptr<void> on_exit(nullptr, [&](void*) { changing = false; });
    for (const Optimizer& optimizer :
         std::array<Optimizer, 4>{Adam{}, Adam{0.5}, Adagrad{}, SGD{}}) {
      const int earlier = adds;
      ASSERT_TRUE(Eventually([&] { return adds > earlier; }));
      Must(store().Configure("emb", {optimizer}));
    }
  });
  deployment_.Restart();
  EXPECT_THAT(Pull(store(), "emb", keys), Each(adds.load()));
}

// Adam's result depends on the order of the pushes, so replay must find the order that they had.
TEST(Replay, OfOverlappingWritesGivesTheSameBits) {
  const TempDir dir;
  const auto store = Must(
      Engine::Open({.dir = dir / "data", .memory_bytes = 64 * kMiB}, {.max_resident_rows = 200}));
  for (const char* name : {"a", "b"})
    Must(store->CreateSparse(name, {.dim = 3, .optimizer = Adam{}}));
  InThreads(5, [&](size_t thread) {
    std::mt19937_64 random(thread);
    for (int round = 0; round < 200; ++round) {
      const Keys keys = KeyRange(random() % 200, 100);
      const Floats values = RandomFloats(random, 300);
      const std::vector<ColumnIn> gradients{{kWeights, std::as_bytes(std::span(values))}};
      Must(store->Write(
          std::array{WriteOp{WriteKind::kPush, thread % 2 == 0 ? "a" : "b", keys, gradients},
                     WriteOp{WriteKind::kPush, "a", keys, gradients}}));
      if (thread == 0 && round == 50) Must(store->MakeRecoveryPoint());
    }
  });
  std::filesystem::create_directory(dir / "copy");
  for (const char* name : {"recovery.json", "point-1"}) {
    std::filesystem::copy(dir.path() / "data" / name, dir.path() / "copy" / name,
                          std::filesystem::copy_options::recursive);
  }
  std::filesystem::create_directory(dir / "copy/log");
  for (const auto& entry : std::filesystem::directory_iterator(dir / "data/log")) {
    if (entry.path().extension() != ".tmp")
      WriteFile(dir.path() / "copy/log" / entry.path().filename(), ReadFile(entry));
  }
  EXPECT_EQ(Image(*Must(LargeScaleKV::Open({.dir = dir / "copy"}))), Image(*store));
}

// An erase of a spilled row keeps only a placeholder in memory. A concurrent push to the same key
// turns that into a whole row.
TEST(Concurrency, ErasesOfSpilledRowsKeepTheCountExact) {
  const TempDir dir;
  const auto store =
      Must(Engine::Open({dir / "data", 64 * kMiB}, {.shards = 2, .max_resident_rows = 50}));
  const SparseVariable emb = Must(store->CreateSparse("emb", PlainSgd(2)));
  InThreads(4, [&](size_t thread) {
    std::mt19937_64 random(Seed() + thread);
    for (size_t round = 0; round < Rounds(400, 10'000); ++round) {
      const Keys keys = KeyRange(random() % 300, 40, 1 + random() % 3);
      Must(random() % 3 == 0 ? emb.Erase(keys) : emb.Push(keys, Floats(80, 1)));
      Pull(*store, "emb", keys);
      if (thread == 0 && round % 50 == 49) Must(store->SaveAll(dir / std::to_string(round)));
    }
  });
  const StoreImage image = Image(*store);
  Must(store->Close());
  EXPECT_EQ(Image(*Must(LargeScaleKV::Open({dir / "data"}))), image);
}

}  // namespace
}  // namespace sparsekv
