#include "bench/parity.h"

#include <algorithm>
#include <cmath>

#include "engine/request/row_sums.h"

namespace sparsekv {

peers::Shape PeerShape(uint32_t dim) {
  const RowwiseAdagrad settings;
  return {kRows, dim, static_cast<float>(settings.lr), static_cast<float>(settings.eps)};
}

void CopyRows(Store& store, uint32_t dim, const NamedPeers& peers) {
  Floats row(dim + 1);
  ForEachBatchOfRows(kRows, [&](KeySpan keys) {
    Floats weights(keys.size() * dim);
    Floats sums(keys.size());
    Must(store.Read(std::array{ReadOp{"emb",
                                      keys,
                                      {{"weights", std::as_writable_bytes(std::span(weights))},
                                       {"sum", std::as_writable_bytes(std::span(sums))}}}}));
    for (const auto& [name, peer] : peers) {
      for (size_t i = 0; i < keys.size(); ++i) {
        *std::copy_n(&weights[i * dim], dim, row.begin()) = sums[i];
        peer->Insert(keys[i], row.data());
      }
    }
  });
  for (const auto& [name, peer] : peers) peer->Finish();
}

void RequireParity(Store& store, uint32_t dim, const NamedPeers& peers) {
  constexpr int kSteps = 10;
  // One step moves a weight about a thousand times as far, so a wrong update cannot pass.
  constexpr float kTolerance = 1e-6;
  const SparseVariable emb(store, "emb");
  StepPlan plan(store);
  Traffic traffic(kRows, kZipf, /*seed=*/7);
  const Floats gradients = BatchGradients(dim);
  std::vector<Key> keys(kBatchKeys);
  Floats ours(gradients.size());
  Floats theirs(gradients.size());
  for (int step = 0; step < kSteps; ++step) {
    for (Key& key : keys) key = traffic.NextKey();
    if (step % 2 == 0) {
      Must(emb.Push(keys, gradients));
    } else {
      PullAndPush(plan, keys, ours, gradients);
    }
    Must(emb.Pull(keys, ours));
    GradientSums sums;
    sums.Add({.keys = keys, .columns = {{"weights", std::as_bytes(std::span(gradients))}}});
    const Gradients merged = std::move(sums).Release();
    for (const auto& [name, peer] : peers) {
      peer->Push(merged.keys, merged.rows.data());
      peer->Pull(keys, theirs.data());
      Require(std::ranges::equal(ours, theirs,
                                 [](float a, float b) { return std::abs(a - b) <= kTolerance; }),
              name + " and sparsekv disagree");
    }
  }
}

}  // namespace sparsekv
