// How memory and disk share rows under one memory budget, tested through a whole store.
#include "engine/engine.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

class Budget : public testing::Test {
 protected:
  void Open(uint64_t bytes) {
    store_ = Must(LargeScaleKV::Open(
        {.dir = dir_ / "data", .memory_bytes = bytes, .durability = Durability::kNone}));
  }
  VariableStats StatsOf(std::string_view name) { return Must(store_->Stats(name)).variables[0]; }

  // Row k gets -k in every column.
  static void Fill(const SparseVariable& variable, uint32_t dim, size_t rows) {
    for (size_t first = 0; first < rows; first += 1000) {
      const Keys keys = KeyRange(first, std::min<size_t>(1000, rows - first));
      Floats gradients;
      for (const Key key : keys) gradients.insert(gradients.end(), dim, static_cast<float>(key));
      Must(variable.Push(keys, gradients));
    }
  }

  TempDir dir_;
  std::unique_ptr<LargeScaleKV> store_;
};

TEST_F(Budget, HasAStatedMinimum) {
  EXPECT_ERROR(LargeScaleKV::Open({.memory_bytes = kMiB}), kInvalidArgument, "at least 16 MiB");
}

TEST_F(Budget, AFullStoreWithoutADirectorySaysSoAndStaysUsable) {
  store_ = Must(LargeScaleKV::Open({.memory_bytes = 16 * kMiB}));
  const SparseVariable emb = Must(store_->CreateSparse("emb", PlainSgd(64)));
  const Floats ones(64000, 1);
  Status status;
  uint64_t rows = 0;
  while ((status = emb.Push(KeyRange(rows, 1000), ones)).ok()) rows += 1000;
  EXPECT_ERROR(status, kResourceExhausted, "emb", "16 MiB is full", "directory");
  EXPECT_EQ(Must(emb.Size()), rows);
  EXPECT_EQ(StatsOf("emb").steps, rows / 1000);
  EXPECT_GT(rows * 256, 12 * kMiB);
  EXPECT_LE(Must(store_->Stats()).memory_bytes, 16 * kMiB);

  Must(emb.Push(KeyRange(0, 1000), ones));
  EXPECT_THAT(Pull(*store_, "emb", {0}), testing::Each(-2));
  Must(emb.Erase(KeyRange(rows, 100'000)));
  Must(emb.Erase(KeyRange(0, rows / 2)));
  Fill(Must(store_->CreateSparse("other", PlainSgd(64))), 64, rows / 4);
}

TEST_F(Budget, TwoHundredVariablesShareIt) {
  Open(256 * kMiB);
  const auto dim_of = [](size_t i) { return static_cast<uint32_t>(1 + i * 127 / 199); };
  for (size_t i = 0; i < 200; ++i)
    Must(store_->CreateSparse(std::to_string(i), PlainSgd(dim_of(i))));
  for (const VariableStats& variable : Must(store_->Stats()).variables)
    EXPECT_EQ(variable.memory_bytes, 0);

  constexpr size_t kRows = 6000;
  for (size_t i = 0; i < 200; ++i) {
    Fill(Must(store_->Sparse(std::to_string(i))), dim_of(i), kRows);
    ASSERT_LE(Must(store_->Stats("0")).memory_bytes, 260 * kMiB);
  }
  uint64_t in_memory = 0;
  for (size_t i = 0; i < 200; ++i) {
    in_memory += StatsOf(std::to_string(i)).rows_in_memory;
    EXPECT_EQ(StatsOf(std::to_string(i)).rows, kRows);
    for (const Key key : {1, 2999, 5999})
      EXPECT_THAT(Pull(*store_, std::to_string(i), {key}), testing::Each(-static_cast<float>(key)));
  }
  EXPECT_LT(in_memory, 200 * kRows);
  EXPECT_GT(in_memory, 50 * kRows);
}

TEST_F(Budget, BusyRowsStayWhileOthersStreamPast) {
  Open(16 * kMiB);
  const SparseVariable busy = Must(store_->CreateSparse("busy", PlainSgd(128)));
  const SparseVariable stream = Must(store_->CreateSparse("stream", PlainSgd(128)));
  const Floats ones(128000, 1);
  for (Key round = 0; round < 100; ++round) {
    Must(busy.Push(KeyRange(0, 1000), ones));
    Must(stream.Push(KeyRange(1000 * round, 1000), ones));
  }
  EXPECT_EQ(StatsOf("busy").rows_in_memory, 1000);
  EXPECT_EQ(StatsOf("busy").disk_lookups, 0);
  EXPECT_LT(StatsOf("stream").rows_in_memory, 30'000);
}

TEST_F(Budget, MemoryMovesToTheVariableInUse) {
  Open(16 * kMiB);
  Fill(Must(store_->CreateSparse("old", PlainSgd(128))), 128, 15'000);
  const SparseVariable recent = Must(store_->CreateSparse("recent", PlainSgd(128)));
  for (int pass = 0; pass < 5; ++pass) Fill(recent, 128, 30'000);
  EXPECT_GT(StatsOf("recent").memory_bytes, 3 * StatsOf("old").memory_bytes);
}

TEST_F(Budget, PrefetchBringsRowsIn) {
  Open(16 * kMiB);
  Fill(Must(store_->CreateSparse("emb", PlainSgd(128))), 128, 40'000);
  // A load that does not fit in memory goes straight to disk.
  Must(store_->SaveAll(dir_ / "save"));
  Must(store_->LoadAll(dir_ / "save"));
  ASSERT_EQ(StatsOf("emb").rows_in_memory, 0);
  ASSERT_TRUE(Eventually([&] { return Must(store_->Stats()).memory_bytes < 8 * kMiB; }));

  Must(store_->Prefetch("emb", KeyRange(500, 1000)));
  ASSERT_TRUE(Eventually([&] { return StatsOf("emb").rows_in_memory == 1000; }));
  EXPECT_THAT(Pull(*store_, "emb", {777}), testing::Each(-777));
  EXPECT_EQ(StatsOf("emb").disk_lookups, 1000);
}

TEST_F(Budget, PrefetchedRowsOfManyVariablesWaitForTheirBatch) {
  constexpr size_t kVariables = 26;
  constexpr size_t kBatches = 3;
  constexpr size_t kKeys = 50;
  Open(16 * kMiB);
  std::vector<SparseVariable> variables;
  for (size_t i = 0; i < kVariables; ++i) {
    variables.push_back(Must(store_->CreateSparse(std::to_string(i), PlainSgd(128))));
    Fill(variables.back(), 128, 1000);
  }
  // Rows that are pushed twice are hotter than any prefetched row, and so drive those out.
  const SparseVariable stream = Must(store_->CreateSparse("stream", PlainSgd(128)));
  const auto stream_past = [&] {
    for (Key first = 0; first < 60'000; first += 1000) {
      for (int i = 0; i < 4; ++i) Must(stream.Push(KeyRange(first, 1000), Floats(128'000, 1)));
    }
  };
  const auto sum_of = [&](uint64_t VariableStats::* count) {
    uint64_t sum = 0;
    for (size_t i = 0; i < kVariables; ++i) sum += StatsOf(std::to_string(i)).*count;
    return sum;
  };
  ASSERT_TRUE(Eventually([&] {
    stream_past();
    return sum_of(&VariableStats::rows_in_memory) == 0;
  }));

  for (size_t batch = 0; batch < kBatches; ++batch) {
    for (const SparseVariable& each : variables)
      Must(each.Prefetch(KeyRange(batch * kKeys, kKeys)));
  }
  ASSERT_TRUE(Eventually(
      [&] { return sum_of(&VariableStats::rows_in_memory) == kVariables * kBatches * kKeys; }));
  stream_past();
  const uint64_t lookups = sum_of(&VariableStats::disk_lookups);
  for (size_t i = 0; i < kVariables; ++i)
    EXPECT_EQ(Pull(*store_, std::to_string(i), KeyRange(0, kBatches * kKeys)).back(), -149);
  EXPECT_EQ(sum_of(&VariableStats::disk_lookups), lookups);
}

TEST_F(Budget, PrefetchingAWholeTableLeavesRoomForWrites) {
  Open(16 * kMiB);
  const SparseVariable emb = Must(store_->CreateSparse("emb", PlainSgd(128)));
  Fill(emb, 128, 60'000);
  const uint64_t lookups = StatsOf("emb").disk_lookups;
  for (Key first = 0; first < 60'000; first += 1000) Must(emb.Prefetch(KeyRange(first, 1000)));
  ASSERT_TRUE(Eventually([&] { return StatsOf("emb").disk_lookups > lookups + 30'000; }));
  Fill(emb, 128, 60'000);
  EXPECT_THAT(Pull(*store_, "emb", {777}), testing::Each(-2 * 777));
  EXPECT_TRUE(Eventually([&] { return Must(store_->Stats()).memory_bytes <= 16 * kMiB; }));
}

TEST_F(Budget, ATableThatFitsReturnsToMemoryAfterALoadOverItself) {
  constexpr size_t kRows = 14'000;
  Open(16 * kMiB);
  const SparseVariable emb = Must(store_->CreateSparse("emb", PlainSgd(128)));
  Fill(emb, 128, kRows);
  Must(store_->SaveAll(dir_ / "save"));
  Must(store_->LoadAll(dir_ / "save"));
  Must(store_->SaveAll(dir_ / "save"));
  Must(emb.Erase(KeyRange(0, 10)));
  // An unknown key costs a read from disk for as long as the disk may have rows.
  Key unknown = kRows;
  ASSERT_TRUE(Eventually([&] {
    const uint64_t lookups = StatsOf("emb").disk_lookups;
    Pull(*store_, "emb", {++unknown});
    return StatsOf("emb").disk_lookups == lookups;
  }));
  EXPECT_EQ(StatsOf("emb").rows_in_memory, kRows - 10);
  EXPECT_TRUE(Eventually([&] { return Must(store_->Stats()).disk_bytes < kMiB; }));

  Must(emb.Push(KeyRange(5, 10), Floats(1280, 1)));
  const StoreImage image = Image(*store_);
  EXPECT_EQ(image.at("emb").rows.size(), kRows - 5);
  EXPECT_EQ(Must(store_->SaveAll(dir_ / "save", {.incremental = true})).rows_written, 10);
  EXPECT_EQ(ImageOfSave(dir_ / "save"), image);
  store_.reset();
  Open(16 * kMiB);
  EXPECT_EQ(Image(*store_), image);
}

TEST_F(Budget, ARequestLargerThanItWorksAndIsGivenBack) {
  Open(16 * kMiB);
  const Keys keys = KeyRange(0, 80'000);
  std::mt19937_64 random(1);
  const Floats rows = RandomFloats(random, keys.size() * 128);
  Must(Must(store_->CreateSparse("emb", PlainSgd(128))).Assign(keys, rows));
  EXPECT_TRUE(Pull(*store_, "emb", keys) == rows);
  EXPECT_TRUE(Eventually([&] { return Must(store_->Stats()).memory_bytes <= 16 * kMiB; }));
}

}  // namespace
}  // namespace sparsekv
