// The data directory: its lock, its size, the replay of loads, and retried writes across restarts.
#include "engine/engine.h"
#include "tests/support/faulty_disk.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(DataDirectory, IsLockedAgainstOtherStores) {
  const TempDir dir;
  const auto store = Must(LargeScaleKV::Open({.dir = dir / "data"}));
  EXPECT_ERROR(LargeScaleKV::Open({.dir = dir / "data/../data/"}), kFailedPrecondition, "in use");
  const Outcome second = RunSparsekv({"serve", "--dir", dir / "data", "--listen", "127.0.0.1:0"});
  EXPECT_EQ(second.status, 1);
  EXPECT_THAT(second.err, testing::HasSubstr("in use"));
  Must(store->Close());
  Must(LargeScaleKV::Open({.dir = dir / "data"}));
}

TEST(DataDirectory, BelongsToOneServerOfOneCount) {
  const TempDir dir;
  const auto open = [&](uint32_t index, uint32_t count) {
    return LargeScaleKV::Open({.dir = dir.path(), .server_index = index, .server_count = count});
  };
  EXPECT_ERROR(Must(open(1, 3))->SaveAll(dir / "save"), kInvalidArgument, "one of 3 servers");
  EXPECT_ERROR(open(2, 3), kInvalidArgument, "server 1 of 3, not 2 of 3");
  EXPECT_ERROR(open(1, 2), kInvalidArgument, "server 1 of 3, not 1 of 2");
  EXPECT_ERROR(open(3, 3), kInvalidArgument, "impossible");
}

TEST(DataDirectory, LeavesOtherPeoplesFilesAlone) {
  const TempDir dir;
  std::filesystem::create_directory(dir / "live");
  WriteFile(dir / "live/concert.wav", "mine");
  EXPECT_ERROR(LargeScaleKV::Open({.dir = dir.path()}), kDataLoss, "not a store's");
  EXPECT_EQ(ReadFile(dir / "live/concert.wav"), "mine");
  EXPECT_ERROR(Must(LargeScaleKV::Open({.dir = dir / "data"}))->SaveAll(dir / "data/live/save"),
               kInvalidArgument, "store's own files");
}

TEST(DataDirectory, IsNotMadeInASave) {
  const TempDir dir;
  Must(Must(LargeScaleKV::Open({}))->SaveAll(dir / "save"));
  EXPECT_ERROR(LargeScaleKV::Open({.dir = dir / "save"}), kInvalidArgument, "is a save");
  EXPECT_FALSE(std::filesystem::exists(dir / "save/LOCK"));
}

TEST(DataDirectory, StaysSmallHoweverLongTheRun) {
  constexpr size_t kLogBytes = 256 * kKiB;
  const TempDir dir;
  const auto store = Must(Engine::Open(
      {dir.path(), 16 * kMiB}, {.max_resident_rows = 200, .log_bytes_per_point = kLogBytes}));
  const SparseVariable emb = Must(store->CreateSparse("emb", PlainSgd(64)));
  uint64_t largest = 0;
  // This logs 50 MB, far more than the directory may hold at any time.
  for (Key round = 0; round < 2000; ++round) {
    Must(emb.Push(KeyRange(round * 37 % 1000, 100), Floats(6400, 1)));
    ASSERT_LT(Must(store->Stats()).log_bytes, 4 * kLogBytes);
    if (round % 20 == 0) largest = std::max(largest, TreeBytes(dir.path()));
  }
  EXPECT_LT(largest, 12 * kMiB);
  Must(store->Close());
  EXPECT_THAT(Must(Files().List(dir / "log")), testing::ElementsAre("synced.json"));
}

TEST(DataDirectory, GetsBackTheSpaceOfADroppedVariable) {
  const TempDir dir;
  const auto store = Must(Engine::Open({dir.path(), 16 * kMiB, Durability::kNone}, {}));
  const SparseVariable emb = Must(store->CreateSparse("emb", PlainSgd(256)));
  for (Key first = 0; first < 40'000; first += 1000)
    Must(emb.Push(KeyRange(first, 1000), Floats(256'000, 1)));
  Must(store->MakeRecoveryPoint());
  ASSERT_GT(Must(store->Stats()).disk_bytes, 20 * kMiB);
  Must(store->Drop("emb"));
  EXPECT_TRUE(Eventually([&] { return TreeBytes(dir.path()) < 2 * kMiB; }));
}

// A copy of a data directory as a crash would leave it, just after a load of parts both large and
// small.
class LoggedLoadTest : public testing::Test {
 protected:
  void SetUp() override {
    FaultyDisk disk(dir_.path());
    const auto store = Must(Engine::Open({dir_ / "data"}, {disk.files()}));
    disk.Intercept([](const FaultyDisk::Call& call) {
      return call.path.native().starts_with("data/point-") ? FaultyDisk::Fault::kNoSpace
                                                           : FaultyDisk::Fault::kNone;
    });
    const auto source = Must(LargeScaleKV::Open({}));
    std::mt19937_64 random(Seed());
    Must(Must(source->CreateSparse("emb", PlainSgd(256)))
             .Push(KeyRange(0, 9000), RandomFloats(random, 9000 * 256UL)));
    Must(source->CreateDense("w", {2}, Floats{1, 2}, Adam{}));
    Must(source->SaveAll(dir_ / "save"));
    Must(store->LoadAll(dir_ / "save"));
    Must(store->Load("renamed", dir_ / "save", {.source = "w", .weights_only = true}));
    Must(store->Configure("emb", {Adagrad{}}));
    expected_ = Image(*store);
    std::filesystem::remove_all(dir_ / "save");
    std::filesystem::copy(dir_ / "data", dir_ / "crashed",
                          std::filesystem::copy_options::recursive);
  }

  std::vector<Path> KeptFiles() const {
    std::vector<Path> files;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(dir_ / "crashed")) {
      if (entry.path().parent_path().filename().native().starts_with(kLoadPrefix))
        files.push_back(entry.path());
    }
    return files;
  }

  const TempDir dir_;
  StoreImage expected_;
};

TEST_F(LoggedLoadTest, IsReplayedWithoutItsSaveAndThenLetsGoOfItsParts) {
  ASSERT_GE(KeptFiles().size(), 3);
  for (int opening = 0; opening < 2; ++opening) {
    EXPECT_TRUE(Image(*Must(LargeScaleKV::Open({dir_ / "crashed", 16 * kMiB}))) == expected_);
    EXPECT_THAT(KeptFiles(), testing::IsEmpty());
  }
}

TEST_F(LoggedLoadTest, ADamagedPartIsNamed) {
  const Path damaged = KeptFiles().at(0);
  std::string bytes = ReadFile(damaged);
  bytes.back() ^= 1;
  WriteFile(damaged, bytes);
  EXPECT_THAT(RunSparsekv({"verify", dir_ / "crashed"}).err, testing::HasSubstr(damaged.native()));
  EXPECT_ERROR(LargeScaleKV::Open({.dir = dir_ / "crashed"}), kDataLoss, damaged.native());
}

TEST(Retries, AreAppliedOnceAcrossCrashesAndRecoveryPoints) {
  const TempDir dir;
  FaultyDisk disk(dir.path());
  const Keys keys{1};
  const Floats one{1};
  const std::array push{
      WriteOp{WriteKind::kPush, "emb", keys, {{kWeights, std::as_bytes(std::span(one))}}}};
  const auto store = Must(Engine::Open({dir / "data"}, {disk.files()}));
  Must(store->CreateSparse("emb", PlainSgd(1)));
  InThreads(4, [&](size_t) {
    for (uint64_t sequence = 1; sequence <= 200; ++sequence) {
      Must(store->WriteFrom({7, sequence}, push));
      ASSERT_LE(Pull(*store, "emb", keys)[0], -static_cast<float>(sequence));
    }
  });
  Must(store->MakeRecoveryPoint());
  const Receipt receipt = Must(store->WriteFrom({8, 1}, push));

  const TempDir copy;
  WriteImage(disk.AfterProcessCrash(), copy.path());
  const auto reopened = Must(Engine::Open({copy / "data"}, {}));
  Must(reopened->WriteFrom({7, 200, true}, push));
  Must(reopened->WriteFrom({8, 1, true}, push));
  EXPECT_EQ(Pull(*reopened, "emb", keys)[0], -201);
  EXPECT_EQ(reopened->CheckReceipt(receipt), OkStatus());
  // The reopened store reaches the same position in a new run. The old run's receipt for that
  // position must still count as lost.
  Must(reopened->Write(push));
  EXPECT_ERROR(reopened->CheckReceipt(Must(store->WriteFrom({}, push))), kDataLoss, "lost writes");
}

TEST(Retries, AWriteThatItsSenderGaveUpOnIsNotApplied) {
  const auto store = Must(Engine::Open({}, {}));
  Must(Must(store->CreateSparse("emb", PlainSgd(1))).Push(Keys{1}, Floats{1}));
  const Origin late{.writer = 1, .sequence = 1, .deadline = std::chrono::system_clock::now()};
  const Keys keys{1};
  EXPECT_ERROR(store->WriteFrom(late, std::array{WriteOp{WriteKind::kErase, "emb", keys}}),
               kDeadlineExceeded, "not applied");
  EXPECT_EQ(Must(store->Size("emb")), 1);
}

TEST(Retries, OfAnExpiredWriterAreAnError) {
  RetryLedger ledger;
  for (uint64_t writer = 1; writer <= RetryLedger::kMaxWriters + 1; ++writer)
    ledger.Note({1, writer}, {writer, 1});
  EXPECT_ERROR(ledger.Applied({.writer = 1, .sequence = 1, .retry = true}), kAborted, "expired");
  EXPECT_FALSE(Must(ledger.Applied({.writer = 1, .sequence = 2})));
  EXPECT_FALSE(Must(ledger.Applied(
      {.writer = 1, .sequence = 2, .retry = true, .known_position = RetryLedger::kMaxWriters})));
  EXPECT_TRUE(
      Must(ledger.Applied({.writer = RetryLedger::kMaxWriters, .sequence = 1, .retry = true})));
}

}  // namespace
}  // namespace sparsekv
