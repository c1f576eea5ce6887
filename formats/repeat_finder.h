// Finds a key that a file has twice, in bounded memory.
#pragma once

#include <optional>

#include "formats/text/output.h"
#include "sparsekv/spec.h"

namespace sparsekv {

class RepeatFinder {
 public:
  struct Repeat {
    uint64_t first_place;
    uint64_t second_place;
  };

  explicit RepeatFinder(const Path& scratch, size_t keys_in_memory = 200'000)
      : scratch_(scratch), keys_in_memory_(keys_in_memory), all_(scratch) {}

  // Places must rise.
  Status Add(std::span<const Key> keys, std::span<const uint64_t> places);
  // The earliest. Call it once, at the end.
  StatusOr<std::optional<Repeat>> Find();

 private:
  Status Search(Spool& spool, int depth);

  const Path scratch_;
  const size_t keys_in_memory_;
  Spool all_;
  std::optional<Repeat> earliest_;
};

}  // namespace sparsekv
