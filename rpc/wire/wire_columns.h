// The columns of a request or a reply, some of which may travel in half precision.
#pragma once

#include "rpc/wire/wire.h"

namespace sparsekv {

class WireColumns {
 public:
  // `bytes` is what the engine takes. With half precision, the column is float32 there.
  void Add(size_t bytes, DType dtype);

  size_t bytes(size_t column) const { return columns_[column].bytes; }
  size_t wide_bytes() const { return wide_bytes_; }
  size_t wire_bytes() const { return wire_bytes_; }
  bool narrows() const { return wire_bytes_ != wide_bytes_; }

  // Between all the columns as the engine has them, and as they travel.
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
