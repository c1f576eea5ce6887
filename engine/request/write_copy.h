// A private copy of a write's arrays.
//
// A write reads its arrays several times: to validate them, to hash the keys, to checksum and
// append the log record, and to apply it. If another thread of the caller changed them in between,
// the index or the log would be damaged.
#pragma once

#include "base/bytes.h"
#include "sparsekv/operations.h"

namespace sparsekv {

class WriteCopy {
 public:
  // Without a log, kKeys is enough: values that change during the write spoil only their own rows.
  enum class Arrays : uint8_t { kKeys, kKeysAndValues };

  WriteCopy(std::span<const WriteOp> ops, Arrays arrays);

  std::span<const WriteOp> ops() const { return ops_; }

 private:
  std::vector<WriteOp> ops_;
  Buffer<Key> words_;
};

}  // namespace sparsekv
