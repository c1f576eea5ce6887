#include "table/memory_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace sparsekv {
namespace {

// Small sizes use the aligned operator new and not aligned_alloc, since conda-forge's jemalloc
// replaces free but not aligned_alloc.
constexpr std::align_val_t kCacheLine{kCacheLineBytes};
constexpr size_t kHugePageBytes = 2 * kMiB;
constexpr size_t kRegionBytes = 64 * kMiB;
constexpr size_t kMappedBytes = kRegionBytes + kHugePageBytes;  // With room to align.

}  // namespace

MemoryPool::~MemoryPool() {
  for (void* region : regions_) munmap(region, kMappedBytes);
}

std::byte* MemoryPool::Allocate(size_t bytes) {
  std::byte* memory = nullptr;
  if (used_.fetch_add(bytes) + bytes <= limit_ || !strict_) {
    memory = bytes == kBlockBytes
                 ? TakeBlock()
                 : static_cast<std::byte*>(operator new(bytes, kCacheLine, std::nothrow));
  }
  if (memory == nullptr) used_ -= bytes;
  return memory;
}

void MemoryPool::Free(std::byte* memory, size_t bytes) {
  const size_t used = used_ -= bytes;
  if (bytes != kBlockBytes) {
    operator delete(memory, kCacheLine);
    return;
  }
  // Returning a block to the system splits its huge page, so keep a few free blocks resident for
  // reuse.
  const MutexLock lock(mutex_);
  if (warm_blocks_.size() * kBlockBytes < std::min(used / 4, 16 * kMiB + used / 128)) {
    warm_blocks_.push_back(memory);
  } else {
    madvise(memory, kBlockBytes, MADV_DONTNEED);
    cold_blocks_.push_back(memory);
  }
}

std::byte* MemoryPool::TakeBlock() {
  const MutexLock lock(mutex_);
  std::vector<std::byte*>& blocks = warm_blocks_.empty() ? cold_blocks_ : warm_blocks_;
  if (blocks.empty() && !MapRegion()) return nullptr;
  std::byte* block = blocks.back();
  blocks.pop_back();
  return block;
}

bool MemoryPool::MapRegion() {
  void* start =
      mmap(nullptr, kMappedBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return false;
  regions_.push_back(start);
  // Keep the rows out of forked children, which cannot use the store. Sharing them would make each
  // of our writes copy a page.
  madvise(start, kMappedBytes, MADV_DONTFORK);
  size_t space = kMappedBytes;
  std::align(kHugePageBytes, kRegionBytes, start, space);
  madvise(start, kRegionBytes, MADV_HUGEPAGE);
  for (size_t end = kRegionBytes; end > 0; end -= kBlockBytes) {
    cold_blocks_.push_back(static_cast<std::byte*>(start) + end - kBlockBytes);
  }
  return true;
}

bool Pages::Resize(size_t bytes) {
  const size_t page_bytes =
      std::min(DivideRoundingUp(bytes, kCacheLineBytes) * kCacheLineBytes, block_bytes_);
  const size_t count = DivideRoundingUp(bytes, block_bytes_);
  if (count == 0 || page_bytes == page_bytes_) return SetCount(count);

  Pages resized(*pool_, block_bytes_);
  resized.page_bytes_ = page_bytes;
  if (!resized.SetCount(count)) return false;
  if (!pages_.empty()) std::memcpy(resized[0], pages_[0], std::min(page_bytes, page_bytes_));
  Swap(resized);
  return true;
}

bool Pages::SetCount(size_t count) {
  const size_t before = pages_.size();
  while (pages_.size() < count) {
    std::byte* page = pool_->Allocate(page_bytes_);
    if (page == nullptr) break;
    pages_.push_back(page);
  }
  const bool enough = pages_.size() >= count;
  while (pages_.size() > (enough ? count : before)) {
    pool_->Free(pages_.back(), page_bytes_);
    pages_.pop_back();
  }
  return enough;
}

void Pages::Swap(Pages& other) {
  std::swap(page_bytes_, other.page_bytes_);
  pages_.swap(other.pages_);
}

}  // namespace sparsekv
