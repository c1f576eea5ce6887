// Reads examples in Paddle's MultiSlot format. For each slot, a line has a count and then that many
// values.
#pragma once

#include "formats/examples/examples.h"
#include "formats/text/line_reader.h"

namespace sparsekv {

bool LooksLikeMultiSlot(std::span<const std::string> first_lines);

// Knows which slot is the label and which are features, and parses lines accordingly. The slots are
// worked out from the first file, and hold for all the others.
class Slots {
 public:
  static StatusOr<Slots> Find(const DataOptions& options, std::span<const std::string> first_lines,
                              const std::string& path);

  // Appends the next example's features. Returns false at the end of the file.
  StatusOr<bool> Next(LineReader& lines, Example& example);
  const std::string& description() const { return description_; }

 private:
  Status TakeSlot(size_t slot, Example& example) const;

  std::string description_;
  std::vector<bool> ignored_;
  std::vector<bool> numeric_;
  size_t label_ = 0;
  std::optional<size_t> id_;
  std::optional<size_t> watched_;
  std::optional<double> positive_from_;
  std::vector<std::string_view> words_;
  std::vector<std::span<const std::string_view>> slots_;  // Each slot's values, in `words_`.
};

}  // namespace sparsekv
