// A background task has no caller to report to, so its failures must be logged, counted and
// retried.
#include "base/mutex.h"
#include "engine/engine.h"
#include "tests/support/faulty_disk.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

using Call = FaultyDisk::Call;

class FailingInBackground : public testing::Test {
 protected:
  FailingInBackground() {
    SetLogCallback([this](LogLevel, std::string_view message) {
      const MutexLock lock(mutex_);
      log_.append(message).append("\n");
    });
  }
  ~FailingInBackground() override {
    store_.reset();
    SetLogCallback(nullptr);
  }

  std::string Logged() {
    const MutexLock lock(mutex_);
    return log_;
  }

  BackgroundError ErrorOf(std::string_view task) {
    for (const BackgroundError& error : Must(store_->Stats()).background_errors) {
      if (error.task == task) return error;
    }
    return {};
  }

  void FailCalls(const std::function<bool(const Call&)>& fails) {
    disk_.Intercept([fails](const Call& call) {
      return fails(call) ? FaultyDisk::Fault::kIoError : FaultyDisk::Fault::kNone;
    });
  }

  // Call it once `task` has work that fails. The task must retry by itself, with no further write.
  void ExpectReportedAndRetried(std::string_view task, const std::string& activity) {
    ASSERT_TRUE(Eventually([&] { return ErrorOf(task).count >= 2; }));
    EXPECT_TRUE(ErrorOf(task).ongoing);
    EXPECT_THAT(ErrorOf(task).message, testing::HasSubstr("Input/output error"));
    EXPECT_THAT(Logged(), testing::ContainsRegex(activity + " failed.*Input/output error"));
    FailCalls([](const Call&) { return false; });
    ASSERT_TRUE(Eventually([&] { return !ErrorOf(task).ongoing; }));
    EXPECT_THAT(Logged(), testing::HasSubstr(activity + " works again"));
  }

  Mutex mutex_;
  std::string log_ ABSL_GUARDED_BY(mutex_);
  TempDir dir_;
  FaultyDisk disk_{dir_.path()};
  std::unique_ptr<Engine> store_ = Must(Engine::Open({dir_ / "data", 16 * kMiB}, {disk_.files()}));
  SparseVariable emb_ = Must(store_->CreateSparse("emb", PlainSgd(256)));
};

TEST_F(FailingInBackground, ARecoveryPoint) {
  FailCalls([](const Call& call) { return call.path.filename() == "recovery.tmp"; });
  Must(store_->Drop("emb"));
  ExpectReportedAndRetried("recovery_point", "making a recovery point");
  EXPECT_EQ(Must(store_->Stats()).log_bytes, 0);
}

TEST_F(FailingInBackground, ASyncOfTheLog) {
  FailCalls([](const Call& call) { return call.name == "sync"; });
  Must(emb_.Push(Keys{1}, Floats(256, 1)));
  ExpectReportedAndRetried("log_sync", "syncing the log");
}

TEST_F(FailingInBackground, Eviction) {
  FailCalls([](const Call& call) { return call.takes_space && call.path.extension() == ".sst"; });
  Must(emb_.Push(KeyRange(0, 20'000), Floats(20'000 * 256, 1)));
  ExpectReportedAndRetried("eviction", "eviction of rows to disk");
  EXPECT_TRUE(Eventually([&] { return Must(store_->Stats()).memory_bytes < 16 * kMiB; }));
}

TEST_F(FailingInBackground, AMerge) {
  // A merge's files have plain numbers for names.
  FailCalls([](const Call& call) {
    return call.name == "create" && call.path.extension() == ".sst" &&
           call.path.filename().native().starts_with('0');
  });
  for (Key first = 0; first < 20'000; first += 1000)
    Must(emb_.Push(KeyRange(first, 1000), Floats(256'000, 1)));
  ExpectReportedAndRetried("compaction", "RocksDB's compaction");
}

TEST_F(FailingInBackground, TheCloseInADestructor) {
  FailCalls([](const Call& call) { return call.path.filename() == "recovery.tmp"; });
  store_.reset();
  EXPECT_THAT(Logged(), testing::ContainsRegex("did not close cleanly.*Input/output error"));
}

TEST_F(FailingInBackground, ATornTailIsLoggedAsItIsDropped) {
  DiskImage image = disk_.AfterProcessCrash();
  auto& segment = image.lower_bound("data/log/0")->second;
  segment = segment.value_or("") + "torn";
  const TempDir copy;
  WriteImage(image, copy.path());
  EXPECT_EQ(Must(Must(LargeScaleKV::Open({copy / "data"}))->Size("emb")), 0);
  EXPECT_THAT(Logged(), testing::HasSubstr("ends after record 1 with 4 B"));
}

}  // namespace
}  // namespace sparsekv
