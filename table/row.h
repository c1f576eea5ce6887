// A record: this header, then a payload whose meaning the table does not know.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/bytes.h"
#include "sparsekv/spec.h"

namespace sparsekv {

#pragma pack(push, 4)
struct Row {
  // The disk does not have this version.
  static constexpr uint8_t kDirty = 1;
  // The key has no row. With kDirty this is a tombstone, whose delete has yet to reach the disk.
  static constexpr uint8_t kAbsent = 2;
  // A pinned placeholder: the disk has the answer, and someone is reading it.
  static constexpr uint8_t kLoading = 4;
  // This version is on its way to the disk. Any change clears the flag.
  static constexpr uint8_t kWriting = 8;

  Key key;
  uint32_t epoch;  // Of the last change. Each snapshot starts a new one.
  uint16_t pins;   // Calls that need the row to stay in memory.
  uint8_t heat;    // Recent uses. Only eviction looks at it.
  uint8_t flags;

  bool present() const { return (flags & (kAbsent | kLoading)) == 0; }
  bool dirty() const { return (flags & kDirty) != 0; }
  bool loading() const { return (flags & kLoading) != 0; }
  void Warm() { heat += heat != UINT8_MAX ? 1 : 0; }

  std::byte* payload() { return reinterpret_cast<std::byte*>(this + 1); }
  const std::byte* payload() const { return reinterpret_cast<const std::byte*>(this + 1); }
};
#pragma pack(pop)

static_assert(sizeof(Row) == 16);

// A growing array of records of one size, outside the arena.
class Records {
 public:
  explicit Records(size_t record_bytes) : record_bytes_(record_bytes) {}

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  size_t record_bytes() const { return record_bytes_; }
  size_t bytes() const { return size_ * record_bytes_; }
  size_t capacity_bytes() const { return buffer_.size(); }
  Row& operator[](size_t i) { return *reinterpret_cast<Row*>(buffer_.data() + i * record_bytes_); }
  const Row& operator[](size_t i) const {
    return *reinterpret_cast<const Row*>(buffer_.data() + i * record_bytes_);
  }

  void Reserve(size_t count) {
    if (count * record_bytes_ <= buffer_.size()) return;
    Buffer<std::byte> larger(count * record_bytes_);
    if (size_ != 0) std::memcpy(larger.data(), buffer_.data(), bytes());
    buffer_ = std::move(larger);
  }
  // New records are not initialized.
  void Resize(size_t count) {
    if (count * record_bytes_ > buffer_.size()) Reserve(count + size_);
    size_ = count;
  }
  void Append(const void* records, size_t count = 1) {
    if (count == 0) return;
    Resize(size_ + count);
    std::memcpy(&(*this)[size_ - count], records, count * record_bytes_);
  }

 private:
  size_t record_bytes_;
  size_t size_ = 0;
  Buffer<std::byte> buffer_;
};

}  // namespace sparsekv
