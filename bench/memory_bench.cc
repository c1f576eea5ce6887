// A store in this process: speed beside a hash map, and bytes a row.
#include <absl/container/flat_hash_map.h>
#include <unistd.h>

#include "accessor/accessor.h"
#include "bench/harness.h"

namespace sparsekv {
namespace {

// It has our vector kernel, and no locks, merging or input checks.
class MapOverSlab {
 public:
  explicit MapOverSlab(uint32_t dim)
      : accessor_(BenchSpec(dim), StoredSeed(BenchSpec(dim), "emb")),
        dim_(dim),
        width_(accessor_.layout().payload_bytes / sizeof(float)),
        slab_(kRows * width_) {
    rows_.reserve(kRows);
    const Floats gradients = Gradients(dim);
    ForEachBatchOfRows(kRows, [&](KeySpan keys) {
      for (const Key key : keys) {
        rows_.emplace(key, rows_.size());
        accessor_.Start(key, 0, reinterpret_cast<std::byte*>(RowOf(key)));
      }
      Push(keys, gradients);
    });
  }

  void Pull(KeySpan keys, Floats& out) {
    for (size_t i = 0; i < keys.size(); ++i)
      std::memcpy(&out[i * dim_], RowOf(keys[i]), dim_ * sizeof(float));
  }

  void Push(KeySpan keys, const Floats& gradients) {
    const Coefficients coefficients = accessor_.MomentOfPush({1}, std::nullopt).step.coefficients;
    for (size_t i = 0; i < keys.size(); ++i) {
      float* row = RowOf(keys[i]);
      const RowUpdate update{row, row + dim_, &gradients[i * dim_]};
      accessor_.kernel()(coefficients, dim_, {&update, 1});
    }
  }

 private:
  float* RowOf(Key key) { return &slab_[rows_.find(key)->second * width_]; }

  Accessor accessor_;
  size_t dim_;
  size_t width_;
  Floats slab_;
  absl::flat_hash_map<Key, uint32_t> rows_;
};

}  // namespace

void MemoryBenchmark() {
  Batches batches(kRows);
  for (const uint32_t dim : {16, 64}) {
    const auto store = Must(LargeScaleKV::Open({}));
    const SparseVariable emb = Fill(*store, dim);
    MapOverSlab peer(dim);
    const Floats gradients = Gradients(dim);
    Floats rows(kBatchKeys * dim);
    Floats peer_rows(rows.size());
    const KeySpan sample = batches.Next();
    Must(emb.Pull(sample, rows));
    peer.Pull(sample, peer_rows);
    Require(rows == peer_rows, "the hash map and the store disagree");

    const auto compare = [&](std::string_view work, std::function<void()> ours,
                             std::function<void()> theirs) {
      const auto rates = Alternate(
          fmt::format("{}, dim {}", work, dim),
          {{"sparsekv", std::move(ours)}, {"absl::flat_hash_map over a slab", std::move(theirs)}},
          kBatchKeys / 1e6, "M keys");
      AtLeast("ratio", rates[0] / rates[1], 2);
    };
    compare(
        "Pull", [&] { Must(emb.Pull(batches.Next(), rows)); },
        [&] { peer.Pull(batches.Next(), rows); });
    compare(
        "Push", [&] { Must(emb.Push(batches.Next(), gradients)); },
        [&] { peer.Push(batches.Next(), gradients); });
  }
}

void FootprintBenchmark() {
  fmt::print("Resident bytes a row, beyond weights and state\n");
  for (const uint32_t dim : {16, 64}) {
    for (const size_t rows : {7'000'000, 10'000'000, 13'000'000}) {
      const uint64_t before = MemoryBytes(getpid(), "VmRSS");
      const auto store = Must(LargeScaleKV::Open({}));
      Fill(*store, dim, rows);
      const auto bytes = static_cast<double>(MemoryBytes(getpid(), "VmRSS") - before);
      AtMost(fmt::format("dim {}, {}M rows", dim, rows / 1'000'000),
             bytes / static_cast<double>(rows) - (dim + 1) * 4.0, 32);
    }
  }
}

}  // namespace sparsekv
