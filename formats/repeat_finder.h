// Finds a key that occurs twice in a file, in bounded memory.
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

  // `places` has each key's position in the file. They must increase, also from call to call.
  Status Add(std::span<const Key> keys, std::span<const uint64_t> places);
  // Returns the repeat whose second place comes first, if any. Call it once, after the last Add.
  StatusOr<std::optional<Repeat>> Find();

 private:
  Status Search(Spool& spool, int depth);

  const Path scratch_;
  const size_t keys_in_memory_;
  Spool all_;
  std::optional<Repeat> earliest_;
};

}  // namespace sparsekv
