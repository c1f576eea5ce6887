// fit [HOST:PORT,...]: trains each key's row toward the key, in this process or on servers.
#include <sparsekv/sparsekv.h>

#include <iostream>

namespace {

absl::Status Fit(sparsekv::Store& store) {
  const auto emb = store.CreateSparse("emb", {.dim = 1, .optimizer = sparsekv::SGD{.lr = 0.5}});
  if (!emb.ok()) return emb.status();

  const std::vector<sparsekv::Key> keys{3, 14, 159};
  std::vector<float> rows(keys.size());
  std::vector<float> gradients(keys.size());
  for (int step = 0; step < 50; ++step) {
    if (auto pulled = emb->Pull(keys, rows); !pulled.ok()) return pulled;
    for (size_t i = 0; i < keys.size(); ++i) gradients[i] = rows[i] - static_cast<float>(keys[i]);
    if (auto pushed = emb->Push(keys, gradients); !pushed.ok()) return pushed;
  }
  for (const float weight : rows) std::cout << weight << '\n';
  return store.Close();
}

absl::Status FitOn(const auto& store) { return store.ok() ? Fit(**store) : store.status(); }

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = argc > 1 ? FitOn(sparsekv::Client::Connect(argv[1]))
                                       : FitOn(sparsekv::LargeScaleKV::Open({}));
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
