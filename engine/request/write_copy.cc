#include "engine/request/write_copy.h"

#include "engine/request/key_notes.h"

namespace sparsekv {

WriteCopy::WriteCopy(std::span<const WriteOp> ops, Arrays arrays) : ops_(ops.begin(), ops.end()) {
  const auto columns_to_copy = [&](WriteOp& op) {
    const bool needed = arrays == Arrays::kKeysAndValues && !HasDistinctKeys(op);
    return std::span(op.columns).first(needed ? op.columns.size() : 0);
  };
  size_t bytes = 0;
  size_t words = 0;
  for (WriteOp& op : ops_) {
    bytes += op.keys.size_bytes();
    words += op.notes == nullptr ? op.keys.size() : 0;
    for (const ColumnIn& column : columns_to_copy(op)) {
      bytes += column.bytes.size();
      words += DivideRoundingUp(column.bytes.size(), sizeof(Key));
    }
  }
  // The store will refuse a write this large, so do not copy it.
  if (bytes > kMaxRequestBytes) return;

  words_ = Buffer<Key>(words);
  Key* next = words_.data();
  const auto copy = [&](Bytes from) {
    auto* to = reinterpret_cast<std::byte*>(next);
    if (!from.empty()) std::memcpy(to, from.data(), from.size());
    next += DivideRoundingUp(from.size(), sizeof(Key));
    return Bytes(to, from.size());
  };
  for (WriteOp& op : ops_) {
    if (op.notes == nullptr) op.keys = SpanOf<Key>(copy(std::as_bytes(op.keys)));
    for (ColumnIn& column : columns_to_copy(op)) column.bytes = copy(column.bytes);
  }
}

}  // namespace sparsekv
