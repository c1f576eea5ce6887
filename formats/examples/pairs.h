// Reads examples whose features are words with colons:
//   libsvm   1 7:0.5 12:1
//   libffm   1 0:7:0.5 1:12:1
//   slots    click:1 3:737395 4:210498, as Paddle's examples have them, or with a bare label first
#pragma once

#include <map>

#include "formats/examples/examples.h"
#include "formats/text/line_reader.h"

namespace sparsekv {

// Returns kLibSvm, kLibFfm or kSlots, or kDetect if the lines are none of them.
StatusOr<DataFormat> DetectPairs(std::span<const std::string> first_lines, const std::string& path,
                                 const DataOptions& options);

// What it learns from the first file holds for all the others.
class PairExamples {
 public:
  // `options` must outlive the result.
  static StatusOr<PairExamples> Find(DataFormat format, const DataOptions& options,
                                     std::span<const std::string> first_lines,
                                     const std::string& path);

  // Appends the next example's features. Returns false at the end of the file.
  StatusOr<bool> Next(LineReader& lines, Example& example);
  std::string description() const;

 private:
  enum class Role : uint8_t { kId, kNumber, kIgnored, kLabel };

  // A slot, a field of libffm's, or an index of libsvm's.
  struct Slot {
    Role role = Role::kId;
    bool gives_id = false;
    bool watched = false;
    uint64_t numbers = 0;  // How many the current line has had.
  };

  PairExamples(DataFormat format, const DataOptions& options)
      : format_(format), options_(&options) {}

  Status FindSlots(std::span<const std::string> first_lines);
  Status TakeLine(Example& example);
  Status TakeLabel(std::string_view text, Example& example);
  Status TakeSlot(std::string_view name, std::string_view text, Slot& slot, Example& example);
  Status TakeValue(std::string_view name, std::string_view text, Example& example) const;

  DataFormat format_;
  const DataOptions* options_;
  std::string label_;  // The label's slot. Empty if the label is the first word.
  std::map<std::string, Slot, std::less<>> slots_;  // Those that hold anything but plain features.
  std::vector<std::string_view> words_;
  size_t labels_ = 0;  // How many the current line has had.
};

}  // namespace sparsekv
