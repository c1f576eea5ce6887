// Finds the keys that occur twice in a file, in bounded memory.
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
  // In place of Find, if the places count from 0. The result is true at each place whose key came
  // earlier, and ends with the last of those.
  StatusOr<std::vector<bool>> MarkAll();

 private:
  // It may visit a repeat more than once.
  Status Search(Spool& spool, int depth, absl::FunctionRef<void(Repeat)> visit);

  const Path scratch_;
  const size_t keys_in_memory_;
  Spool all_;
};

}  // namespace sparsekv
