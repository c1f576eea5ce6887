// A shard's records, numbered from 0 with no gaps.
#pragma once

#include <algorithm>

#include "table/memory_pool.h"
#include "table/row.h"

namespace sparsekv {

// Not thread-safe. Records move in memory only when the capacity changes.
class Arena {
 public:
  // Maps record numbers to addresses. It is valid until the capacity changes, and small enough to
  // copy into registers.
  struct View {
    std::byte* const* pages;
    size_t record_bytes;
    uint64_t per_block;
    uint64_t reciprocal;

    Row& operator[](uint32_t number) const {
      // number / per_block, without a division.
      const auto block =
          static_cast<uint64_t>((__uint128_t{reciprocal} * (uint64_t{number} + 1)) >> 64);
      return *reinterpret_cast<Row*>(pages[block] + (number - block * per_block) * record_bytes);
    }
  };

  Arena(MemoryPool& pool, size_t record_bytes)
      : block_bytes_(BlockBytesFor(record_bytes)),
        pages_(pool, block_bytes_),
        record_bytes_(record_bytes),
        per_block_(kBlockBytes / record_bytes),
        reciprocal_(UINT64_MAX / per_block_) {}

  View view() const { return {pages_.data(), record_bytes_, per_block_, reciprocal_}; }
  Row& operator[](uint32_t number) const { return view()[number]; }

  uint32_t size() const { return size_; }
  size_t record_bytes() const { return record_bytes_; }
  size_t bytes() const { return pages_.bytes(); }
  size_t capacity() const {
    return bytes() / block_bytes_ * per_block_ + bytes() % block_bytes_ / record_bytes_;
  }

  // Append needs spare capacity, and RemoveLast needs a record.
  uint32_t Append() { return size_++; }
  void RemoveLast() { --size_; }

  bool Grow(size_t records) { return records <= capacity() || pages_.Resize(BytesFor(records)); }
  void Shrink(size_t records) {
    const size_t wanted = BytesFor(records);
    if (wanted + std::min(bytes() / 3, block_bytes_) <= bytes()) pages_.Resize(wanted);
  }

 private:
  // Large records can leave up to half of a standard block empty, so they get blocks sized to fit.
  static size_t BlockBytesFor(size_t record_bytes) {
    const size_t unused = kBlockBytes % record_bytes;
    if (unused <= kBlockBytes / 64) return kBlockBytes;
    return DivideRoundingUp(kBlockBytes - unused, kCacheLineBytes) * kCacheLineBytes;
  }

  // A small arena is copied when it grows, so it gets a quarter more than it needs.
  size_t BytesFor(size_t records) const {
    if (records > per_block_) return DivideRoundingUp(records, per_block_) * block_bytes_;
    return std::min((records + records / 4) * record_bytes_, block_bytes_);
  }

  size_t block_bytes_;
  Pages pages_;
  size_t record_bytes_;
  uint64_t per_block_;
  uint64_t reciprocal_;
  uint32_t size_ = 0;
};

}  // namespace sparsekv
