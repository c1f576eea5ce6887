// Views and buffers of raw bytes. Every format is little-endian, as the host must be.
#pragma once

#include <bit>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <string_view>

namespace sparsekv {

static_assert(std::endian::native == std::endian::little);

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
inline constexpr size_t kGiB = 1024 * kMiB;

inline Bytes AsBytes(std::string_view text) { return std::as_bytes(std::span(text)); }

inline std::string_view AsText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <typename T>
Bytes BytesOf(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

// `bytes` must be aligned for T.
template <typename T>
std::span<const T> SpanOf(Bytes bytes) {
  return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
}

template <typename T>
T LoadUnaligned(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
void StoreUnaligned(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Like memcpy, but inline for rows of a few cache lines, where the call would cost more than the
// copying.
inline void CopyRow(std::byte* to, const std::byte* from, size_t count) {
  // A Piece fills one register if the caller is compiled for AVX2, and two otherwise.
  using Piece [[gnu::vector_size(32), gnu::aligned(1), gnu::may_alias]] = char;
  if (count % 64 != 0 || count > 512) {
    std::memcpy(to, from, count);
    return;
  }
#pragma GCC unroll 8
  for (size_t offset = 0; offset < count; offset += sizeof(Piece)) {
    *reinterpret_cast<Piece*>(to + offset) = *reinterpret_cast<const Piece*>(from + offset);
    asm volatile("");  // Keeps GCC from turning the loop back into a call to memcpy.
  }
}

// Calls body(dim). The commonest widths are passed as compile-time constants, so that the loops in
// `body` unroll.
template <typename Body>
[[gnu::always_inline]] inline void WithCommonDim(size_t dim, const Body& body) {
  switch (dim) {
    case 8:
      return body(std::integral_constant<size_t, 8>());
    case 16:
      return body(std::integral_constant<size_t, 16>());
    case 32:
      return body(std::integral_constant<size_t, 32>());
    case 64:
      return body(std::integral_constant<size_t, 64>());
    default:
      return body(dim);
  }
}

constexpr size_t DivideRoundingUp(size_t a, size_t b) { return (a + b - 1) / b; }

// An array of fixed size that, unlike a vector, leaves its elements uninitialized.
template <typename T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size) : data_(std::make_unique_for_overwrite<T[]>(size)), size_(size) {}

  T* data() const { return data_.get(); }
  size_t size() const { return size_; }
  std::span<T> span() const { return {data_.get(), size_}; }
  T& operator[](size_t i) const { return data_[i]; }

 private:
  std::unique_ptr<T[]> data_;
  size_t size_ = 0;
};

}  // namespace sparsekv
