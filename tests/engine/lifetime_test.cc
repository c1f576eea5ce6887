// Admission, expiry and following a save, under load. tests/python checks their effect on single
// rows.
#include "engine/engine.h"
#include "tests/support/deployment.h"

namespace sparsekv {
namespace {

class Lifetime : public StoreTest {};

ON_EVERY_TOPOLOGY(Lifetime);

TEST_P(Lifetime, AShrinkKeepsWhatIsPushedMeanwhile) {
  VariableSpec spec = PlainSgd(2);
  spec.expiry = Idle{2};
  Create("emb", spec);
  const Keys keys = KeyRange(0, 3000);
  for (int64_t round = 1; round <= 5; ++round) {
    const SparseVariable emb(store(), "emb");
    Must(emb.Push(keys, Floats(6000, 1)));
    Must(emb.Shrink());
    // The next shrink expires every row. A row that is pushed meanwhile must exist afterwards,
    // whether the push or the shrink reaches it first.
    InThreads(2, [&](size_t thread) {
      if (thread == 0) return void(Must(emb.Shrink()));
      for (Key first = 0; first < 1500; first += 50)
        Must(emb.Push(KeyRange(first, 50), Floats(100, 1)));
    });
    ASSERT_EQ(Must(emb.Size()), 1500);
    for (const float weight : Pull(store(), "emb", KeyRange(0, 1500))) ASSERT_LE(weight, -1);
    const StoreImage before = Image(store());
    deployment_.Restart();
    ASSERT_EQ(Image(store()), before);
  }
}

TEST(EndlessIds, RowsAndDiskStayLevelOnAnEndlessStream) {
  const TempDir dir;
  const auto store =
      Must(Engine::Open({.dir = dir / "data", .memory_bytes = 32 * kMiB},
                        {.max_resident_rows = 2000, .log_bytes_per_point = 4 * kMiB}));
  const SparseVariable emb =
      Must(store->CreateSparse("emb", {.dim = 16, .admission = MinCount{2}, .expiry = Idle{3}}));
  std::mt19937_64 random(Seed());
  const size_t ids = Rounds(20'000, 200'000);
  // Rows, waiting keys and disk bytes, in periods 6 to 20 and in periods 36 to 50.
  std::array<std::array<std::vector<uint64_t>, 3>, 2> samples;
  for (size_t period = 1; period <= 50; ++period) {
    for (int step = 0; step < 10; ++step) {
      Keys keys(ids / 10);
      for (Key& key : keys) key = period * ids + random() % ids;
      Must(emb.Push(keys, RandomFloats(random, keys.size() * 16)));
    }
    Must(emb.Shrink());
    Must(store->MakeRecoveryPoint());
    if (period <= 5 || (period > 20 && period <= 35)) continue;
    const StoreStats stats = Must(store->Stats());
    const std::array<uint64_t, 3> now{stats.variables[0].rows, stats.variables[0].waiting_keys,
                                      stats.disk_bytes};
    for (size_t i = 0; i < now.size(); ++i) samples[period / 30][i].push_back(now[i]);
  }
  // Medians, since a sample may catch a compaction that has both its inputs and outputs on disk.
  std::array<std::array<uint64_t, 3>, 2> medians{};
  for (size_t i = 0; i < 6; ++i) {
    std::vector<uint64_t>& values = samples[i / 3][i % 3];
    std::ranges::sort(values);
    medians[i / 3][i % 3] = values[values.size() / 2];
  }
  const auto& [early, late] = medians;
  fmt::print("rows {} then {}; waiting keys {} then {}; disk bytes {} then {}\n", early[0], late[0],
             early[1], late[1], early[2], late[2]);
  EXPECT_GT(early[2], 0);
  EXPECT_LT(late[0], early[0] * 105 / 100);
  EXPECT_LT(late[1], early[1] * 105 / 100);
  EXPECT_LT(late[2], early[2] * 130 / 100);
}

TEST(Following, EachReadSeesOneSaveOfAllVariables) {
  const TempDir dir;
  const auto trainer = Must(LargeScaleKV::Open({}));
  const auto follower = Must(Engine::Open({.dir = dir / "scratch",
                                           .memory_bytes = 64 * kMiB,
                                           .source = {{.path = dir / "save", .follow = true}}},
                                          {.max_resident_rows = 300}));
  EXPECT_ERROR(follower->Size("a"), kNotFound, "\"a\"");
  const Keys keys = KeyRange(0, 1000);
  // In version v, the keys below 10 * v have no row, and the others hold v.
  const auto publish = [&](int version) {
    for (const char* name : {"a", "b"}) {
      const SparseVariable variable = Must(trainer->CreateSparse(name, PlainSgd(1)));
      Must(variable.Assign(keys, Floats(1000, static_cast<float>(version))));
      Must(variable.Erase(KeyRange(0, 10 * static_cast<size_t>(version))));
    }
    Must(trainer->SaveAll(dir / "save", {.incremental = version % 8 != 0, .weights_only = true}));
    ASSERT_TRUE(
        Eventually([&] { return follower->Size("b").value_or(0) == 1000U - 10 * version; }));
  };
  publish(1);
  std::atomic<bool> publishing = true;
  InThreads(3, [&](size_t thread) {
    if (thread == 0) {
      const std::shared_ptr<void> on_exit(nullptr, [&](void*) { publishing = false; });
      for (int version = 2; version <= 20; ++version) publish(version);
    }
    for (Floats a(1000), b(1000); publishing && !testing::Test::HasFailure();) {
      Must(follower->Read(
          std::array{ReadOp{"a", keys, {{kWeights, std::as_writable_bytes(std::span(a))}}},
                     ReadOp{"b", keys, {{kWeights, std::as_writable_bytes(std::span(b))}}}}));
      Floats expected(1000, a.back());
      std::fill_n(expected.begin(), 10 * static_cast<size_t>(a.back()), 0);
      EXPECT_EQ(a, expected);
      EXPECT_EQ(b, expected);
    }
  });
  EXPECT_ERROR(SparseVariable(*follower, "a").Erase(keys), kFailedPrecondition, "read-only");
  Must(follower->Close());
}

}  // namespace
}  // namespace sparsekv
