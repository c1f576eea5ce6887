// Training must go on while the disk that a save writes to is stalled.
#include <rocksdb/file_system.h>

#include <future>

#include "engine/engine.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

// Blocks the creation of a save's parts until Release is called.
class StalledDisk : public rocksdb::FileSystemWrapper {
 public:
  StalledDisk() : FileSystemWrapper(rocksdb::FileSystem::Default()) {}
  const char* Name() const override { return "StalledDisk"; }

  rocksdb::IOStatus NewWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                                    std::unique_ptr<rocksdb::FSWritableFile>* file,
                                    rocksdb::IODebugContext* debug) override {
    if (path.find("/save/part-") != std::string::npos) released_.wait();
    return target()->NewWritableFile(path, options, file, debug);
  }
  void Release() { release_.set_value(); }

 private:
  std::promise<void> release_;
  std::shared_future<void> released_ = release_.get_future();
};

class SlowSave : public testing::Test {
 protected:
  static constexpr uint32_t kDim = 256;
  static constexpr size_t kRows = 40'000;
  static constexpr size_t kBatch = 10'000;

  // Runs `train` during a stalled save. The save must still show the rows as they were at its cut.
  void Run(const std::string& data, const std::function<void()>& train) {
    const auto disk = std::make_shared<StalledDisk>();
    store_ = Must(
        Engine::Open({data, 128 * kMiB}, {.files = Files(disk), .log_bytes_per_point = 16 * kMiB}));
    Must(store_->CreateSparse("emb", PlainSgd(kDim)));
    PushToAllRows();
    const StoreImage at_start = Image(*store_);
    Store::PendingSave save = Must(store_->StartSave(std::nullopt, dir_ / "save", {}));
    train();
    EXPECT_EQ(save.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
    disk->Release();
    Must(save.get());
    EXPECT_EQ(ImageOfSave(dir_ / "save"), at_start);
  }

  void PushToAllRows() {
    for (Key first = 0; first < kRows && !HasFailure(); first += kBatch) {
      EXPECT_EQ(
          SparseVariable(*store_, "emb").Push(KeyRange(first, kBatch), Floats(kBatch * kDim, 1)),
          OkStatus());
    }
  }

  size_t ChunkFiles() const {
    return std::ranges::count_if(
        std::filesystem::directory_iterator(dir_ / "data/live"),
        [](const auto& file) { return file.path().filename().native().starts_with("chunk-"); });
  }

  TempDir dir_;
  std::unique_ptr<Engine> store_;
};

TEST_F(SlowSave, LeavesOldValuesInTheDataDirectory) {
  Run(dir_ / "data", [&] {
    // This logs so much that the writes must wait for a recovery point.
    for (int pass = 0; pass < 3; ++pass) PushToAllRows();
    EXPECT_GT(ChunkFiles(), 10);
  });
  EXPECT_EQ(ChunkFiles(), 0);
  EXPECT_THAT(Pull(*store_, "emb", {0, kRows - 1}), testing::Each(-4));
}

TEST_F(SlowSave, GivesWayToARecoveryPoint) {
  Run(dir_ / "data", [&] { EXPECT_EQ(store_->MakeRecoveryPoint(), OkStatus()); });
}

TEST_F(SlowSave, OnlySlowsPushesDownWithoutADirectory) {
  Run("", [&] { PushToAllRows(); });
  EXPECT_THAT(Pull(*store_, "emb", {0, kRows - 1}), testing::Each(-2));
}

}  // namespace
}  // namespace sparsekv
