// The peers that keep rows in memory. Each knows its dim at compile time, and reserves room for all
// rows at the start.
#include <absl/container/flat_hash_map.h>
#include <sys/mman.h>
#include <libcuckoo/cuckoohash_map.hh>

#include <array>
#include <cstring>
#include <unordered_map>
#include <vector>

#include "bench/peers/adagrad.h"

namespace sparsekv::peers {
namespace {

template <typename T>
struct HugePages {
  using value_type = T;  // NOLINT(readability-identifier-naming)

  HugePages() = default;
  template <typename Other>
  explicit HugePages(const HugePages<Other>& /*other*/) {}
  bool operator==(const HugePages&) const = default;

  T* allocate(size_t count) {
    void* memory = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    madvise(memory, count * sizeof(T), MADV_HUGEPAGE);
    return static_cast<T*>(memory);
  }
  void deallocate(T* memory, size_t count) { munmap(memory, count * sizeof(T)); }
};

template <size_t Dim>
using Row = std::array<float, Dim + 1>;

template <size_t Dim>
Row<Dim> ToRow(const float* values) {
  Row<Dim> row;
  std::memcpy(row.data(), values, sizeof row);
  return row;
}

// Each table class below has Insert(key, row) and Visit(keys, use). Visit calls use(i, row) for
// each key in order.

// libcuckoo with the rows inside its buckets, as in TensorFlow Recommenders Addons. The table is
// locked once for its whole life, so lookups pay for no locks.
template <size_t Dim>
class Cuckoo {
 public:
  explicit Cuckoo(size_t rows) : map_(rows), locked_(map_.lock_table()) {}
  void Insert(uint64_t key, const float* row) { locked_.insert(key, ToRow<Dim>(row)); }
  void Visit(Keys keys, auto use) {
    for (size_t i = 0; i < keys.size(); ++i) use(i, locked_.find(keys[i])->second.data());
  }

 private:
  using Map = libcuckoo::cuckoohash_map<uint64_t, Row<Dim>, absl::Hash<uint64_t>>;
  Map map_;
  typename Map::locked_table locked_;
};

template <size_t Dim>
class Vectors {
 public:
  explicit Vectors(size_t rows) { map_.reserve(rows); }
  void Insert(uint64_t key, const float* row) { map_.try_emplace(key, row, row + Dim + 1); }
  void Visit(Keys keys, auto use) {
    for (size_t i = 0; i < keys.size(); ++i) use(i, map_.find(keys[i])->second.data());
  }

 private:
  std::unordered_map<uint64_t, std::vector<float>> map_;
};

// Visits rows whose addresses are known, and prefetches each well ahead.
template <size_t Dim>
void Gather(size_t count, auto row_at, auto use) {
  constexpr size_t kAhead = 32;
  // Prefetch into the L2 cache, as sparsekv does.
  const auto prefetch = [&](size_t i) {
    for (size_t offset = 0; offset < sizeof(Row<Dim>); offset += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(row_at(i)) + offset, 0, 2);
  };
  for (size_t i = 0; i < std::min(kAhead, count); ++i) prefetch(i);
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) prefetch(i + kAhead);
    use(i, row_at(i));
  }
}

// flat_hash_map from key to a row in one array. `Tuned` adds huge pages and prefetching.
template <size_t Dim, bool Tuned>
class Slab {
 public:
  explicit Slab(size_t rows) {
    slab_.reserve(rows);
    map_.reserve(rows);
  }
  void Insert(uint64_t key, const float* row) {
    map_.emplace(key, slab_.emplace_back(ToRow<Dim>(row)).data());
  }
  void Visit(Keys keys, auto use) {
    if constexpr (Tuned) {
      constexpr size_t kGroup = 8;
      constexpr size_t kAhead = 16;
      found_.resize(keys.size());
      for (size_t first = 0; first < keys.size(); first += kGroup) {
        for (size_t i = first + kAhead; i < std::min(first + kAhead + kGroup, keys.size()); ++i)
          map_.prefetch(keys[i]);
        for (size_t i = first; i < std::min(first + kGroup, keys.size()); ++i)
          found_[i] = map_.find(keys[i])->second;
      }
      Gather<Dim>(keys.size(), [found = found_.data()](size_t i) { return found[i]; }, use);
    } else {
      for (size_t i = 0; i < keys.size(); ++i) use(i, map_.find(keys[i])->second);
    }
  }

 private:
  template <typename T>
  using Allocator = std::conditional_t<Tuned, HugePages<T>, std::allocator<T>>;

  std::vector<Row<Dim>, Allocator<Row<Dim>>> slab_;
  absl::flat_hash_map<uint64_t, float*, absl::Hash<uint64_t>, std::equal_to<>,
                      Allocator<std::pair<const uint64_t, float*>>>
      map_;
  std::vector<float*> found_;
};

template <size_t Dim>
using PlainSlab = Slab<Dim, false>;
template <size_t Dim>
using TunedSlab = Slab<Dim, true>;

template <size_t Dim>
class Array {
 public:
  Array(size_t rows, uint64_t row_of_key) : row_of_key_(row_of_key) { rows_.reserve(rows); }
  void Insert(uint64_t /*key*/, const float* row) { rows_.push_back(ToRow<Dim>(row)); }
  void Visit(Keys keys, auto use) {
    const auto row_at = [keys, rows = rows_.data(), factor = row_of_key_](size_t i) {
      return rows[keys[i] * factor].data();
    };
    Gather<Dim>(keys.size(), row_at, use);
  }

 private:
  uint64_t row_of_key_;
  std::vector<Row<Dim>, HugePages<Row<Dim>>> rows_;
};

template <template <size_t> typename Rows, size_t Dim>
class InMemory final : public Peer {
 public:
  explicit InMemory(const Shape& shape, auto... more) : shape_(shape), rows_(shape.rows, more...) {}

  void Insert(uint64_t key, const float* row) override { rows_.Insert(key, row); }
  [[gnu::flatten]] void Pull(Keys keys, float* weights) override {
    rows_.Visit(keys, [=](size_t i, const float* row) {
      std::memcpy(weights + i * Dim, row, Dim * sizeof(float));
    });
  }
  [[gnu::flatten]] void Push(Keys keys, const float* gradients) override {
    rows_.Visit(keys, [gradients, shape = shape_](size_t i, float* row) {
      Descend(shape, Dim, gradients + i * Dim, row);
    });
  }

 private:
  Shape shape_;
  Rows<Dim> rows_;
};

template <template <size_t> typename Rows>
std::unique_ptr<Peer> Make(const Shape& shape, auto... more) {
  if (shape.dim == 16) return std::make_unique<InMemory<Rows, 16>>(shape, more...);
  return std::make_unique<InMemory<Rows, 64>>(shape, more...);
}

}  // namespace

std::unique_ptr<Peer> Libcuckoo(const Shape& shape) { return Make<Cuckoo>(shape); }
std::unique_ptr<Peer> FlatHashMap(const Shape& shape) { return Make<PlainSlab>(shape); }
std::unique_ptr<Peer> UnorderedMap(const Shape& shape) { return Make<Vectors>(shape); }
std::unique_ptr<Peer> PrefetchingFlatHashMap(const Shape& shape) { return Make<TunedSlab>(shape); }
std::unique_ptr<Peer> PlainArray(const Shape& shape, uint64_t row_of_key) {
  return Make<Array>(shape, row_of_key);
}

}  // namespace sparsekv::peers
