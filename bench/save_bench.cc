// Saves and loads of rows in memory, and what a save costs the pushes beside it.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "bench/harness.h"

namespace sparsekv {
namespace {

constexpr uint32_t kDim = 64;

// A virtual machine may give free pages back to its host, and then touching them costs several
// times the work that we measure. This starts every round with enough pages that it still has.
void TouchFreeMemory() {
  constexpr size_t kBytes = 4 * kGiB;
  void* memory = mmap(nullptr, kBytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Require(memory != MAP_FAILED, "there is too little memory");
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::memset(memory, 1, kBytes);
  munmap(memory, kBytes);
}

void WriteAndSync(const Path& path, uint64_t bytes, Bytes piece) {
  const auto file = Must(Files().Create(path));
  for (; bytes > 0; bytes -= std::min<uint64_t>(bytes, piece.size()))
    Must(file->Append(piece.first(std::min<uint64_t>(bytes, piece.size()))));
  Must(file->Sync());
}

void CompareWithTheDisk(Store& store, const TempDir& dir) {
  const uint64_t bytes = Must(store.SaveAll(dir / "save")).bytes_written;
  const Floats noise = Gradients(kDim);
  const auto clear = [&] {
    for (const char* name : {"save", "plain"}) std::filesystem::remove_all(dir / name);
    sync();
    TouchFreeMemory();
  };
  std::unique_ptr<LargeScaleKV> target;
  const auto load = [&] { Must(target->LoadAll(dir / "save")); };
  const auto open_target = [&](const std::string& data) {
    target.reset();
    std::filesystem::remove_all(dir / "data");
    target = Must(LargeScaleKV::Open({.dir = data}));
    TouchFreeMemory();
  };
  const auto rates = Alternate(
      "Saving and loading 10M rows of dim 64",
      {{"a plain synced write of as many bytes",
        [&] { WriteAndSync(dir / "plain", bytes, std::as_bytes(std::span(noise))); }, clear},
       {"save", [&] { Must(store.SaveAll(dir / "save")); }, clear},
       {"load into a store that is memory only", load, [&] { open_target(""); }},
       {"load into a store with a directory", load, [&] { open_target(dir / "data"); }}},
      static_cast<double>(bytes) / 1e6, "MB", 3, 0);
  Require(Must(target->Size("emb")) == kRows, "the load lost rows");
  AtLeast("save / plain write", rates[1] / rates[0], 0.7);
  AtLeast("load into memory / save", rates[2] / rates[1], 1);
  AtLeast("load into a directory / save", rates[3] / rates[1], 1);
}

void PushBesideSaves(Store& store, const SparseVariable& emb, const TempDir& dir) {
  constexpr int kRounds = 3;
  Batches batches(kRows);
  const Floats gradients = Gradients(kDim);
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
  for (int round = 0; round < kRounds; ++round) {
    std::filesystem::remove_all(dir / "save");
    sync();
    const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(2);
    const double alone = push_rate_until([&] { return std::chrono::steady_clock::now() > end; });
    TouchFreeMemory();
    auto save = std::async(std::launch::async, [&] { Must(store.SaveAll(dir / "save")); });
    shares.push_back(push_rate_until([&] {
                       return save.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
                     }) /
                     alone);
    save.get();
  }
  std::ranges::sort(shares);
  fmt::print("Pushes during a save\n");
  AtLeast(fmt::format("share of their rate without one ({:.2f} to {:.2f})", shares.front(),
                      shares.back()),
          shares[kRounds / 2], 0.5);
  AtMost("slowest push of all rounds, ms", 1000 * slowest, 100);
}

void SaveAnIncrement(Store& store, const SparseVariable& emb, const TempDir& dir) {
  const uint64_t before = Must(store.SaveAll(dir / "save")).bytes_written;
  const Floats gradients = Gradients(kDim);
  ForEachBatchOfRows(kRows / 100, [&](KeySpan keys) {
    Must(emb.Push(keys, std::span(gradients).first(keys.size() * kDim)));
  });
  const uint64_t increment =
      Must(store.SaveAll(dir / "save", {.incremental = true})).bytes_written +
      std::filesystem::file_size(dir / "save/manifest.json");
  fmt::print("An incremental save after 1% of the rows have changed\n");
  AtMost("percent of a full save's bytes",
         100 * static_cast<double>(increment) / static_cast<double>(before), 2);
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
