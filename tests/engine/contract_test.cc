// The behaviour that every kind of Store must share, for keys, batches and errors.
#include <sys/mman.h>

#include <cmath>
#include <set>

#include "tests/support/deployment.h"

namespace sparsekv {
namespace {

using testing::Each;
using testing::ElementsAre;
using Contract = StoreTest;
ON_EVERY_TOPOLOGY(Contract);
INSTANTIATE_TEST_SUITE_P(
    Behind, Contract,
    testing::Values(
        Topology{.name = "Sync", .servers = 2, .mode = Communicator::Mode::kSync},
        Topology{.name = "Async", .memory_bytes = kGiB, .mode = Communicator::Mode::kAsync},
        Topology{.name = "HalfAsync", .memory_bytes = kGiB, .mode = Communicator::Mode::kHalfAsync},
        Topology{.name = "Geo", .servers = 2, .mode = Communicator::Mode::kGeo}),
    testing::PrintToStringParamName());

TEST_P(Contract, ExtremeKeysAreDistinctRows) {
  const Keys keys{0,
                  Key(-1),
                  Key(-2),
                  Key(INT64_MIN),
                  INT64_MAX,
                  5,
                  (Key{1} << 32) + 5,
                  Key{1} << 53,
                  (Key{1} << 53) + 1};
  const Floats rows{1, 2, 3, 4, 5, 6, 7, 8, 9};
  const SparseVariable emb = Create("emb", PlainSgd(1));
  Must(emb.Assign(keys, rows));
  // Make other rows busier, so that a store that spills moves these keys to disk.
  for (int i = 0; i < 20; ++i) Must(emb.Push(KeyRange(100, 500), Floats(500, 1)));
  Must(emb.Erase(KeyRange(100, 500)));
  EXPECT_EQ(Pull(store(), "emb", keys), rows);
  Must(store().Save("emb", save_));
  Must(store().Load("copy", save_, {.source = "emb"}));
  EXPECT_EQ(Pull(store(), "copy", keys), rows);
  EXPECT_EQ(Must(store().Size("copy")), 9);
}

TEST_P(Contract, FirstValuesAgreeEverywhere) {
  Create("emb", {.dim = 2, .initializer = Normal{}});
  const Floats rows = Pull(store(), "emb", {9, 4, 9});
  EXPECT_EQ(Pull(deployment_.other_store(), "emb", {9, 4, 9}), rows);
  EXPECT_THAT(rows, ElementsAre(rows[4], rows[5], testing::Ne(rows[0]), testing::Ne(rows[1]),
                                rows[0], rows[1]));
  EXPECT_THAT(Pull(store(), "emb", {9}, Missing::kZeros), Each(0));
  Create("twin", {.dim = 2, .initializer = Normal{}});
  EXPECT_NE(Pull(store(), "twin", {9, 4, 9}), rows);
}

TEST_P(Contract, ReadingChangesNothing) {
  const SparseVariable emb = Create("emb", {.dim = 3});
  Must(emb.Push(KeyRange(0, 100), Floats(300, 1)));
  const StoreImage before = Image(store());
  const Keys unknown = KeyRange(100, 1000);
  Pull(store(), "emb", unknown);
  Must(emb.Prefetch(unknown));
  std::vector<uint8_t> found(3);
  Must(emb.Contains(Keys{99, 100, 99}, found));
  EXPECT_THAT(found, ElementsAre(1, 0, 1));
  EXPECT_EQ(Must(emb.Size()), 100);
  EXPECT_EQ(Image(store()), before);
}

TEST_P(Contract, RepeatedKeysAreOneUpdate) {
  for (const size_t others : {0, 60'000}) {
    const std::string name = std::to_string(others);
    const SparseVariable emb = Create(name, {32, Adagrad{.lr = 0.1}, Constant{0}});
    Keys keys = KeyRange(7, others + 2);
    keys.back() = 7;
    Floats gradients(keys.size() * 32, 1);
    std::fill(gradients.end() - 32, gradients.end(), 3);
    Must(emb.Push(keys, gradients));
    EXPECT_THAT(Pull(store(), name, {7}), Each(testing::FloatEq(-0.1F)));
  }
}

TEST_P(Contract, NothingAndNearlyNothingSucceed) {
  const SparseVariable emb = Create("emb", PlainSgd(2));
  for (const uint64_t rows : {0, 1}) {
    Must(emb.Push(KeyRange(5, rows), Floats(2 * rows, 1)));
    Must(emb.Pull({}, {}));
    Must(emb.Erase({}));
    Must(emb.Contains({}, {}));
    Must(emb.Prefetch({}));
    Must(store().Write({}));
    const StoreImage before = Image(store());
    EXPECT_EQ(Must(store().Save("emb", save_)).rows_written, rows);
    Must(store().Load("emb", save_));
    EXPECT_EQ(Must(emb.Size()), rows);
    EXPECT_EQ(Image(store()), before);
  }
}

TEST_P(Contract, LargeCallsAreExactAndInOrder) {
  std::mt19937_64 random(1);
  Keys keys(100'000);
  for (Key& key : keys) key = random();
  const Floats rows = RandomFloats(random, keys.size() * 64);
  Must(Create("emb", PlainSgd(64)).Assign(keys, rows));
  EXPECT_TRUE(Pull(store(), "emb", keys) == rows);

  const Floats value = RandomFloats(random, 10'000'001);
  const DenseVariable dense = Must(store().CreateDense("w", {value.size()}, value, SGD{.lr = 1}));
  Floats pulled(value.size());
  Must(dense.Pull(pulled));
  EXPECT_TRUE(pulled == value);
  Must(dense.Push(value));
  Must(dense.Pull(pulled));
  EXPECT_TRUE(pulled == Floats(value.size(), 0));
}

TEST_P(Contract, AReplyAboveTheLimitIsRefused) {
  const SparseVariable emb = Create("emb", PlainSgd(kMaxDim));
  const Keys keys = KeyRange(0, 40'000);
  // Reserve address space but no memory. A refused pull must not touch it.
  const size_t count = keys.size() * kMaxDim;
  void* rows = mmap(nullptr, count * sizeof(float), PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(rows, MAP_FAILED);
  EXPECT_ERROR(emb.Pull(keys, {static_cast<float*>(rows), count}), kInvalidArgument, "emb",
               "limit of 1536 MiB");
  munmap(rows, count * sizeof(float));
  Must(emb.Push(Keys{1}, Floats(kMaxDim, 1)));
  EXPECT_THAT(Pull(store(), "emb", {1}), Each(-1));
}

TEST_P(Contract, BadWritesNameTheirCauseAndChangeNothing) {
  const SparseVariable emb = Create("emb", PlainSgd(2));
  const Keys keys = KeyRange(1000, 50);
  const Floats ones(100, 1);
  Must(emb.Push(keys, ones));
  const StoreImage before = Image(store());
  for (const float bad : {NAN, INFINITY}) {
    Floats gradients = ones;
    gradients[85] = bad;
    EXPECT_ERROR(emb.Push(keys, gradients), kInvalidArgument, "\"emb\"", "key 1042", "gradient");
    EXPECT_ERROR(emb.Assign(keys, gradients), kInvalidArgument, "\"emb\"", "key 1042");
    EXPECT_ERROR(emb.Push(keys, ones, bad), kInvalidArgument, "lr must be finite");
  }
  EXPECT_ERROR(emb.Add(Keys{3, 3}, Floats(4, 3e38F)), kInvalidArgument, "key 3", "overflow");
  EXPECT_ERROR(emb.Push(keys, Floats(99, 1)), kInvalidArgument, "\"emb\"", "got 99 values",
               "need 100");
  const std::vector<ColumnIn> weights{{kWeights, std::as_bytes(std::span(ones))}};
  EXPECT_ERROR(store().Write(std::array{WriteOp{WriteKind::kPush, "emb", keys, weights},
                                        WriteOp{WriteKind::kPush, "nope", keys, weights}}),
               kNotFound, "\"nope\"", "has: \"emb\"");
  EXPECT_ERROR(store().Write(std::array{
                   WriteOp{WriteKind::kAssign, "emb", keys, {{"sum", weights[0].bytes}}}}),
               kInvalidArgument, "no column \"sum\"");
  EXPECT_ERROR(SparseVariable(store(), "nope").Pull({}, {}), kNotFound, "\"nope\"");
  EXPECT_EQ(Image(store()), before);
}

TEST_P(Contract, CreatingAgainNeedsTheSameSpec) {
  Must(Create("emb", PlainSgd(4)).Push(Keys{1}, Floats(4, 1)));
  EXPECT_EQ(Must(Create("emb", PlainSgd(4)).Size()), 1);
  EXPECT_ERROR(store().CreateSparse("emb", PlainSgd(8)), kInvalidArgument, "\"dim\":4",
               "\"dim\":8");
  EXPECT_ERROR(store().CreateSparse("wide", PlainSgd(kMaxDim + 1)), kInvalidArgument, "\"wide\"",
               "dim must be");
  EXPECT_ERROR(store().Dense("emb"), kInvalidArgument, "is sparse");
}

TEST_P(Contract, ANameIsOnlyAName) {
  for (const char* name : {"../x", "a/b.weight", "/", "manifest.json", "\"quoted\" \\ 表"})
    Must(Create(name, PlainSgd(1)).Push(Keys{1}, Floats{1}));
  Must(store().SaveAll(save_));
  EXPECT_EQ(ImageOfSave(save_), Image(store()));
  EXPECT_FALSE(std::filesystem::exists(dir_ / "x"));
  for (const auto& entry : std::filesystem::directory_iterator(save_))
    EXPECT_TRUE(entry.is_regular_file()) << entry;
  for (const std::string& name :
       {std::string(), std::string("a\nb"), std::string("\xff"), std::string(256, 'x')}) {
    EXPECT_ERROR(store().CreateSparse(name, PlainSgd(1)), kInvalidArgument, "name must");
  }
}

TEST_P(Contract, DenseVariablesAreCreatedOnce) {
  for (const Shape& shape : {Shape{}, Shape{0, 3}, Shape{2, 3}, Shape{5, 1000}}) {
    const size_t count = std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies());
    const std::string name = std::to_string(count);
    Must(store().CreateDense(name, shape, Floats(count, 5), SGD{.lr = 1}));
    const DenseVariable again =
        Must(deployment_.other_store().CreateDense(name, shape, Floats(count, 9), SGD{.lr = 1}));
    Must(again.Push(Floats(count, 1), /*lr=*/2));
    Must(again.Add(Floats(count, 0.5)));
    Floats value(count);
    Must(Must(store().Dense(name)).Pull(value));
    EXPECT_THAT(value, Each(3.5));
    EXPECT_ERROR(again.Assign(Floats(count + 1)), kInvalidArgument, name, "values for a shape");
  }
  EXPECT_ERROR(SparseVariable(store(), "6").Push(Keys{1}, Floats(6)), kInvalidArgument,
               "it is dense");
}

TEST_P(Contract, AScanSeesEachLastingKeyOnceDespiteWrites) {
  constexpr size_t kDim = 1024;  // Wide, so that the scan takes several batches.
  const SparseVariable emb = Create("emb", PlainSgd(kDim));
  Must(emb.Assign(KeyRange(0, 6000), Floats(6000 * kDim, 1)));
  std::multiset<Key> seen;
  Key round = 0;
  Must(emb.Scan([&](std::span<const Key> keys, std::span<const float> rows) {
    EXPECT_EQ(rows.size(), keys.size() * kDim);
    seen.insert(keys.begin(), keys.end());
    Must(emb.Erase(KeyRange(5000 + 100 * round, 100)));
    Must(emb.Push(KeyRange(round * 500, 500), Floats(500 * kDim, 1)));
    return emb.Push(KeyRange(10'000 + 300 * round++, 300), Floats(300 * kDim, 1));
  }));
  EXPECT_GT(round, 2);
  for (Key key = 0; key < 5000; ++key) ASSERT_EQ(seen.count(key), 1) << key;
}

TEST_P(Contract, AnotherClientsChangesAreNoticed) {
  if (GetParam().mode) GTEST_SKIP() << "a communicator stops at a push that it cannot deliver";
  const SparseVariable emb = Create("emb", PlainSgd(2));
  Must(emb.Push(Keys{1}, Floats(2, 1)));
  Must(deployment_.other_store().Drop("emb"));
  EXPECT_ERROR(emb.Push(Keys{1}, Floats(2, 1)), kNotFound, "\"emb\"");
  Must(deployment_.other_store().CreateSparse("emb", PlainSgd(3)));
  Must(emb.Push(Keys{1}, Floats(3, 1)));
  Must(deployment_.other_store().Drop("emb"));
  Must(deployment_.other_store().CreateSparse("emb", PlainSgd(4)));
  EXPECT_EQ(emb.Push(Keys{1}, Floats(3, 1)).code(), StatusCode::kInvalidArgument);
  Must(emb.Push(Keys{1}, Floats(4, 1)));
  EXPECT_THAT(Pull(store(), "emb", {1}), ElementsAre(-1, -1, -1, -1));
}

TEST_P(Contract, ClosingUnderLoadFailsLaterCalls) {
  const SparseVariable emb = Create("emb", PlainSgd(1));
  std::atomic<int> pushes = 0;
  InThreads(4, [&](size_t thread) {
    if (thread == 0) {
      EXPECT_TRUE(Eventually([&] { return pushes > 20; }));
      Must(store().Close());
      return;
    }
    Status status;
    while ((status = emb.Push(KeyRange(0, 200), Floats(200, 1))).ok()) ++pushes;
    EXPECT_ERROR(status, kFailedPrecondition, "closed");
  });
  EXPECT_ERROR(store().SaveAll(save_), kFailedPrecondition, "closed");
}

}  // namespace
}  // namespace sparsekv
