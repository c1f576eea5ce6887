// XXH3 hashes, and random ids.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/bytes.h"

namespace sparsekv {

uint64_t HashBytes(Bytes bytes, uint64_t seed = 0);

// HashBytes over data that comes in pieces.
class Checksum {
 public:
  Checksum();
  ~Checksum();

  void Add(Bytes bytes);
  uint64_t value() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Sixteen lower-case hexadecimal digits.
std::string Hex(uint64_t value);

// From the system's entropy, and never zero.
uint64_t RandomId();

}  // namespace sparsekv
