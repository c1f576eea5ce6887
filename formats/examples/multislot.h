// Paddle's MultiSlot lines: for each slot a count, and then that many ids.
#pragma once

#include "formats/examples/examples.h"
#include "formats/text/line_reader.h"

namespace sparsekv {

inline constexpr size_t kMultiSlotPreviewLines = 200;

bool LooksLikeMultiSlot(std::span<const std::string> first_lines);

// What each slot is for. The files of one job share it.
class Slots {
 public:
  static StatusOr<Slots> Find(const DataOptions& options, std::span<const std::string> first_lines,
                              const std::string& path);

  // False at the end.
  StatusOr<bool> Next(LineReader& lines, Example& example);

 private:
  std::vector<bool> ignored_;
  size_t label_ = 0;
  std::optional<size_t> id_;
  std::optional<size_t> watched_;
  std::optional<double> positive_from_;
  std::vector<std::string_view> words_;
  std::vector<std::span<const std::string_view>> slots_;  // Of words_.
};

}  // namespace sparsekv
