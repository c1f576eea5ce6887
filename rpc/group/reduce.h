// The arithmetic of an all-reduce, for both C++ and Python.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "base/bytes.h"
#include "sparsekv/group.h"

namespace sparsekv {

// Combines the members' arrays element by element. There must be at least one, and all must have
// the same length. They are combined in the order given, so every member gets the same bits. A NaN
// from any member makes that element NaN.
template <typename Number>
std::vector<Number> Reduce(std::span<const Bytes> members, Reduction reduction) {
  std::vector<Number> reduced(members.front().size() / sizeof(Number));
  for (size_t i = 0; i < reduced.size(); ++i) {
    Number& result = reduced[i] = LoadUnaligned<Number>(&members.front()[i * sizeof(Number)]);
    for (const Bytes member : members.subspan(1)) {
      const auto value = LoadUnaligned<Number>(&member[i * sizeof(Number)]);
      if (reduction != Reduction::kSum) {
        const bool better = reduction == Reduction::kMin ? value < result : value > result;
        if (better || std::isnan(value)) result = value;
      } else if constexpr (std::is_integral_v<Number>) {
        __builtin_add_overflow(result, value, &result);  // Wraps around, as NumPy does.
      } else {
        result += value;
      }
    }
  }
  return reduced;
}

}  // namespace sparsekv
