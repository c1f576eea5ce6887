// A record is a Row header, followed by a payload whose meaning only the accessor knows.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/bytes.h"
#include "base/row_kind.h"
#include "sparsekv/spec.h"

namespace sparsekv {

#pragma pack(push, 4)
struct Row {
  // The disk does not have this version.
  static constexpr uint8_t kDirty = 1;
  // The key has no row. With kDirty this is a tombstone, whose delete has yet to reach the disk.
  static constexpr auto kAbsent = static_cast<uint8_t>(RowKind::kAbsent);
  // A pinned placeholder for a row that some call is reading from disk.
  static constexpr uint8_t kLoading = 4;
  // Eviction is writing this version to disk. Any change to the row clears the flag.
  static constexpr uint8_t kWriting = 8;
  // The bits that mark a short or a waiting row.
  static constexpr auto kShortKinds = static_cast<uint8_t>(RowKind::kWaiting);

  Key key;
  uint32_t epoch;  // When the row last changed. Each snapshot starts a new epoch.
  uint16_t pins;   // How many calls need the row to stay in memory.
  uint8_t heat;    // A count of recent uses, for eviction.
  uint8_t flags;

  bool present() const { return (flags & (kAbsent | kLoading)) == 0; }
  RowKind row_kind() const {
    return present() ? static_cast<RowKind>(flags & kShortKinds) : RowKind::kAbsent;
  }
  bool full() const { return (flags & (kAbsent | kLoading | kShortKinds)) == 0; }
  // Whether reads and sizes include the row. They leave out absent and waiting keys.
  bool visible() const { return full() || row_kind() == RowKind::kShort; }
  bool dirty() const { return (flags & kDirty) != 0; }
  bool loading() const { return (flags & kLoading) != 0; }
  void Warm() { heat += heat != UINT8_MAX ? 1 : 0; }

  std::byte* payload() { return reinterpret_cast<std::byte*>(this + 1); }
  const std::byte* payload() const { return reinterpret_cast<const std::byte*>(this + 1); }
};
#pragma pack(pop)

static_assert(sizeof(Row) == 16);

// The two sizes of a table's records. A row of any kind fits in `full_bytes`.
struct RecordSizes {
  size_t full_bytes = sizeof(Row);
  size_t short_bytes = sizeof(Row);

  static RecordSizes OfPayloads(size_t full_payload, size_t short_payload) {
    return {sizeof(Row) + full_payload, sizeof(Row) + short_payload};
  }
  bool has_short_rows() const { return short_bytes != sizeof(Row); }
  size_t BytesOf(const Row& row) const { return row.full() ? full_bytes : short_bytes; }
};

// Counts admitted rows, and keys that are waiting for admission.
struct KeyCount {
  int64_t rows = 0;
  int64_t waiting = 0;

  void Add(RowKind row_kind, int64_t count) {
    if (row_kind != RowKind::kAbsent) (row_kind == RowKind::kWaiting ? waiting : rows) += count;
  }
  KeyCount& operator+=(KeyCount other) {
    rows += other.rows;
    waiting += other.waiting;
    return *this;
  }
};

// Copies a record to one of another size, cutting it short or padding it with zeros.
inline void CopyRecord(Row& to, size_t to_bytes, const void* from, size_t from_bytes) {
  auto* bytes = reinterpret_cast<std::byte*>(&to);
  std::memcpy(bytes, from, std::min(to_bytes, from_bytes));
  if (from_bytes < to_bytes) std::memset(bytes + from_bytes, 0, to_bytes - from_bytes);
}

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

  // Empties it for records of another size, and keeps its memory.
  void Reset(size_t record_bytes) {
    record_bytes_ = record_bytes;
    size_ = 0;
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
