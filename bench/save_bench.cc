// Benchmarks saves and loads of rows in memory, and how much a save slows concurrent pushes.
#include <unistd.h>

#include <algorithm>

#include "bench/harness.h"

namespace sparsekv {
namespace {

constexpr uint32_t kDim = 64;
constexpr size_t kTouchedBytes = 4 * kGiB;

void Check(const std::string& what, const Series& values, Target target) {
  Line{"Saves", what}.Report("Result", values, target);
}

void WriteAndSync(const Path& path, uint64_t bytes, Bytes piece) {
  const auto file = Must(Files().Create(path));
  for (; bytes > 0; bytes -= std::min<uint64_t>(bytes, piece.size()))
    Must(file->Append(piece.first(std::min<uint64_t>(bytes, piece.size()))));
  Must(file->Sync());
}

void CompareWithTheDisk(Store& store, const TempDir& dir) {
  const uint64_t bytes = Must(store.SaveAll(dir / "save")).bytes_written;
  const Floats noise = BatchGradients(kDim);
  const auto clear = [&] {
    for (const char* name : {"save", "plain"}) std::filesystem::remove_all(dir / name);
    sync();
    TouchFreeMemory(kTouchedBytes);
  };
  std::unique_ptr<LargeScaleKV> target;
  const auto load = [&] { Must(target->LoadAll(dir / "save")); };
  const auto open_target = [&](const std::string& data) {
    target.reset();
    std::filesystem::remove_all(dir / "data");
    target = Must(LargeScaleKV::Open({.dir = data}));
    TouchFreeMemory(kTouchedBytes);
  };
  const auto once = [&](Work prepare, Work step) {
    return After(std::move(prepare), Timed(std::move(step), static_cast<double>(bytes) / 1e6, 0));
  };
  const auto rates = Line{"MB/s", "10M rows of dim 64"}.Alternate(
      {{"Plain synced write",
        once(clear, [&] { WriteAndSync(dir / "plain", bytes, std::as_bytes(std::span(noise))); })},
       {"Save", once(clear, [&] { Must(store.SaveAll(dir / "save")); })},
       {"Load, memory only", once([&] { open_target(""); }, load)},
       {"Load, with a directory", once([&] { open_target(dir / "data"); }, load)}},
      3);
  Require(Must(target->Size("emb")) == kRows, "the load lost rows");
  Check("Save, as a share of the plain write", Ratios(rates[1], rates[0]), AtLeast(0.7));
  Check("Load, memory only, as a share of the save", Ratios(rates[2], rates[1]), AtLeast(1));
  Check("Load, with a directory, as a share of the save", Ratios(rates[3], rates[1]), AtLeast(0.6));
}

void PushBesideSaves(Store& store, const SparseVariable& emb, const TempDir& dir) {
  constexpr int kTrials = 3;
  Batches batches(kRows);
  const Floats gradients = BatchGradients(kDim);
  double slowest = 0;
  const auto push_rate_until = [&](const std::function<bool()>& done) {
    double pushes = 0;
    const double seconds = SecondsOf([&] {
      for (; !done(); ++pushes)
        slowest = std::max(slowest, SecondsOf([&] { Must(emb.Push(batches.Next(), gradients)); }));
    });
    return pushes / seconds;
  };
  std::vector<double> shares;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::filesystem::remove_all(dir / "save");
    sync();
    const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(2);
    const double alone = push_rate_until([&] { return std::chrono::steady_clock::now() > end; });
    TouchFreeMemory(kTouchedBytes);
    auto save = std::async(std::launch::async, [&] { Must(store.SaveAll(dir / "save")); });
    shares.push_back(push_rate_until([&] {
                       return save.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
                     }) /
                     alone);
    save.get();
  }
  Check("Pushes during a save, as a share of their usual rate", shares, AtLeast(0.5));
  Check("The slowest of those pushes, ms", {1000 * slowest}, AtMost(100));
}

void SaveAnIncrement(Store& store, const SparseVariable& emb, const TempDir& dir) {
  const uint64_t before = Must(store.SaveAll(dir / "save")).bytes_written;
  const Floats gradients = BatchGradients(kDim);
  ForEachBatchOfRows(kRows / 100, [&](KeySpan keys) {
    Must(emb.Push(keys, std::span(gradients).first(keys.size() * kDim)));
  });
  const uint64_t increment =
      Must(store.SaveAll(dir / "save", {.incremental = true})).bytes_written +
      std::filesystem::file_size(dir / "save/manifest.json");
  Check("An increment after 1% of the rows change, percent of the bytes",
        {100 * static_cast<double>(increment) / static_cast<double>(before)}, AtMost(2));
}

}  // namespace

void SaveBenchmark() {
  const TempDir dir;
  const auto store = Must(LargeScaleKV::Open({}));
  const SparseVariable emb = Fill(*store, kDim);
  CompareWithTheDisk(*store, dir);
  PushBesideSaves(*store, emb, dir);
  SaveAnIncrement(*store, emb, dir);
}

}  // namespace sparsekv
