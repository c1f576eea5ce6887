// The peers: embedding tables built on other libraries, to compare sparsekv with. This folder is
// compiled with -march=native. It must include no header of the product, or the linker might give
// the product this folder's copies of inline functions.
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

  // Call Insert once for each row, in order of row number, and then call Finish.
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

// These peers take one step for each appearance of a key, whereas sparsekv first sums a key's
// gradients.
std::unique_ptr<Peer> Libcuckoo(const Shape& shape);
std::unique_ptr<Peer> FlatHashMap(const Shape& shape);
std::unique_ptr<Peer> UnorderedMap(const Shape& shape);
std::unique_ptr<Peer> PrefetchingFlatHashMap(const Shape& shape);
// No hash table at all: a key times `row_of_key`, modulo 2^64, must be its row number.
std::unique_ptr<Peer> PlainArray(const Shape& shape, uint64_t row_of_key);

struct RocksDbOptions {
  std::string directory;
  size_t memory_bytes;
  bool direct_reads;
};
// Opens the database in `options.directory`, or creates it.
std::unique_ptr<Peer> RocksDb(const Shape& shape, const RocksDbOptions& options);

}  // namespace sparsekv::peers
