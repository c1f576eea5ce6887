// A write's arrays, copied out of its caller's reach.
//
// A write reads its arrays several times: to check them, to hash the keys, to checksum and append
// the log's record, and to apply it. In the caller's process another thread may change them
// meanwhile, which would damage the index or the log.
#pragma once

#include "base/bytes.h"
#include "sparsekv/operations.h"

namespace sparsekv {

class WriteCopy {
 public:
  // Values that go to no log can only spoil their own rows, so they need no copy.
  enum class Arrays : uint8_t { kKeys, kKeysAndValues };

  WriteCopy(std::span<const WriteOp> ops, Arrays arrays);

  std::span<const WriteOp> ops() const { return ops_; }

 private:
  std::vector<WriteOp> ops_;
  Buffer<Key> words_;
};

}  // namespace sparsekv
