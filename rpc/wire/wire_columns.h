// The columns of a request or a reply, some of which may travel in half precision.
#pragma once

#include "rpc/wire/wire.h"

namespace sparsekv {

// "Wide" is a column's layout in the engine, and "wire" is its layout in a message.
class WireColumns {
 public:
  // Appends a column that takes `bytes` in the engine, and travels as `dtype`. kFloat32 means that
  // the column travels unchanged, whatever its type.
  void Add(size_t bytes, DType dtype);

  size_t bytes(size_t column) const { return columns_[column].bytes; }
  size_t wide_bytes() const { return wide_bytes_; }
  size_t wire_bytes() const { return wire_bytes_; }
  bool narrows() const { return wire_bytes_ != wide_bytes_; }

  // Both convert all the columns, which lie one after another.
  void ToWire(const std::byte* wide, std::byte* wire) const;
  void FromWire(const std::byte* wire, std::byte* wide) const;

 private:
  struct Extent {
    size_t bytes;
    DType dtype;
  };

  std::vector<Extent> columns_;
  size_t wide_bytes_ = 0;
  size_t wire_bytes_ = 0;
};

}  // namespace sparsekv
