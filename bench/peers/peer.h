// Embedding tables made of other libraries. This folder is compiled for the CPU that builds it, and
// so includes nothing that the product's code could be linked to instead of its own.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace sparsekv::peers {

using Keys = std::span<const uint64_t>;

// A row is `dim` weights and then row-wise Adagrad's sum. Pull and Push take only keys that exist.
class Peer {
 public:
  virtual ~Peer() = default;

  // Call it for each row once, in the order of their numbers, and then call Finish.
  virtual void Insert(uint64_t key, const float* row) = 0;
  virtual void Finish() {}

  virtual void Pull(Keys keys, float* weights) = 0;
  virtual void Push(Keys keys, const float* gradients) = 0;
};

struct Shape {
  size_t rows;
  uint32_t dim;  // 16 or 64.
  float lr;
  float eps;
};

// These take a step for each appearance of a key, where sparsekv first sums its gradients.
std::unique_ptr<Peer> Libcuckoo(const Shape& shape);
std::unique_ptr<Peer> FlatHashMap(const Shape& shape);
std::unique_ptr<Peer> UnorderedMap(const Shape& shape);
std::unique_ptr<Peer> PrefetchingFlatHashMap(const Shape& shape);
// `row_of_key` times a key must be the number of its row.
std::unique_ptr<Peer> PlainArray(const Shape& shape, uint64_t row_of_key);

struct RocksDbOptions {
  std::string directory;
  size_t memory_bytes;
  bool direct_reads;
};
// It has the rows that the directory had.
std::unique_ptr<Peer> RocksDb(const Shape& shape, const RocksDbOptions& options);

}  // namespace sparsekv::peers
