#include "rpc/wire/wire_columns.h"

#include "accessor/precision.h"

namespace sparsekv {

void WireColumns::Add(size_t bytes, DType dtype) {
  columns_.push_back({bytes, dtype});
  wide_bytes_ += bytes;
  wire_bytes_ += WireBytes(bytes, dtype);
}

void WireColumns::ToWire(const std::byte* wide, std::byte* wire) const {
  for (const auto [bytes, dtype] : columns_) {
    if (dtype == DType::kFloat32) {
      std::copy_n(wide, bytes, wire);
    } else {
      Narrow(dtype, SpanOf<float>(Bytes(wide, bytes)), wire);
    }
    wide += bytes;
    wire += WireBytes(bytes, dtype);
  }
}

void WireColumns::FromWire(const std::byte* wire, std::byte* wide) const {
  for (const auto [bytes, dtype] : columns_) {
    if (dtype == DType::kFloat32) {
      std::copy_n(wire, bytes, wide);
    } else {
      Widen(dtype, wire, {reinterpret_cast<float*>(wide), bytes / sizeof(float)});
    }
    wide += bytes;
    wire += WireBytes(bytes, dtype);
  }
}

}  // namespace sparsekv
