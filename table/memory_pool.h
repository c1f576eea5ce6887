// The memory that all rows and indexes of a store share.
#pragma once

#include <atomic>
#include <vector>

#include "base/bytes.h"
#include "base/mutex.h"

namespace sparsekv {

// One size for nearly every large allocation, so that what one variable frees fits any other.
inline constexpr size_t kBlockBytes = 256 * kKiB;

inline constexpr size_t kCacheLineBytes = 64;

// Thread-safe. Blocks are cut from huge pages, and smaller sizes come from the heap.
class MemoryPool {
 public:
  // A strict pool refuses allocations beyond its limit. Any other pool allows them, and relies on
  // eviction to get back under the limit.
  MemoryPool(size_t limit_bytes, bool strict) : limit_(limit_bytes), strict_(strict) {}
  ~MemoryPool();

  // `bytes` is at most kBlockBytes. The result is aligned to a cache line, or null if refused.
  std::byte* Allocate(size_t bytes);
  void Free(std::byte* memory, size_t bytes);

  // Counts memory that was allocated elsewhere against the limit. Never refused.
  void Charge(size_t bytes) { used_ += bytes; }
  void Refund(size_t bytes) { used_ -= bytes; }

  // Counts the lists of erased keys that incremental saves need. Returns false while those lists
  // take more than 1/32 of the limit.
  bool CountErasureBytes(int64_t change) {
    used_ += change;
    return (erasure_bytes_ += change) <= limit_ / 32;
  }

  size_t used() const { return used_.load(std::memory_order_relaxed); }
  size_t limit() const { return limit_; }

 private:
  std::byte* TakeBlock();
  bool MapRegion() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t limit_;
  const bool strict_;
  std::atomic<size_t> used_ = 0;
  std::atomic<size_t> erasure_bytes_ = 0;

  Mutex mutex_;
  std::vector<void*> regions_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::byte*> warm_blocks_ ABSL_GUARDED_BY(mutex_);  // Free, and still resident.
  std::vector<std::byte*> cold_blocks_
      ABSL_GUARDED_BY(mutex_);  // Free, and never touched or given back to the system.
};

// A resizable run of memory: one small allocation, or any number of blocks.
class Pages {
 public:
  // `block_bytes` is a whole number of cache lines, and at most kBlockBytes.
  explicit Pages(MemoryPool& pool, size_t block_bytes = kBlockBytes)
      : pool_(&pool), block_bytes_(block_bytes) {}
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { Resize(0); }

  // Rounds a size above one block up to whole blocks, and keeps as much of the contents as fits.
  // Returns false, and changes nothing, if the pool refuses.
  bool Resize(size_t bytes);
  void Swap(Pages& other);

  size_t bytes() const { return pages_.size() * page_bytes_; }
  std::byte* const* data() const { return pages_.data(); }
  std::byte* operator[](size_t page) const { return pages_[page]; }

 private:
  bool SetCount(size_t count);

  MemoryPool* pool_;
  size_t block_bytes_;
  size_t page_bytes_ = 0;
  std::vector<std::byte*> pages_;
};

}  // namespace sparsekv
