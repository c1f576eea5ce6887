// Another thread may change a caller's arrays during a write to a store in the same process.
#include "engine/engine.h"
#include "tests/support/faulty_disk.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(CallersArrays, MayChangeWhileTheWriteIsLogged) {
  const TempDir dir;
  FaultyDisk disk(dir.path());
  const auto store = Must(Engine::Open({dir / "data", 64 * kMiB}, {disk.files()}));
  const auto trainer = Must(Communicator::Open(*store, {.mode = Communicator::Mode::kAsync}));
  Must(trainer->Start());
  Keys keys = KeyRange(0, 20'480);
  Floats values(keys.size() * 2, 1);
  // This runs on the writing thread, after the log record's checksum is computed and before its
  // arrays are written.
  disk.Intercept([&](const FaultyDisk::Call& call) {
    if (call.name == "append" && call.path.extension() == ".log") {
      keys.back() += 1;
      values.back() += 1;
    }
    return FaultyDisk::Fault::kNone;
  });
  Must(store->CreateDense("w", {values.size()}, values, SGD{}));
  Must(Must(store->CreateSparse("emb", PlainSgd(2))).Push(keys, values));
  Must(SparseVariable(*trainer, "emb").Add(keys, values));
  disk.Intercept([](const FaultyDisk::Call&) { return FaultyDisk::Fault::kNone; });

  const TempDir copy;
  WriteImage(disk.AfterProcessCrash(), copy.path());
  EXPECT_EQ(Image(*Must(LargeScaleKV::Open({copy / "data"}))), Image(*store));
}

}  // namespace
}  // namespace sparsekv
