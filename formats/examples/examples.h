// Reads labelled training examples from CSV, Criteo and MultiSlot files. docs/command-line.md
// describes the formats.
#pragma once

#include <absl/functional/function_ref.h>

#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "sparsekv/spec.h"

namespace sparsekv {

struct Example {
  bool positive = false;
  std::vector<Key> features;  // One for each field that is not empty.
  std::string id = {};        // From DataOptions::id_column.
  // The range of `features`, [first, second), that comes from DataOptions::watched_column.
  std::pair<uint32_t, uint32_t> watched = {0, 0};
};

enum class DataFormat : uint8_t { kDetect, kCsv, kCriteo, kMultiSlot };

struct DataOptions {
  std::vector<std::string> files;
  DataFormat format = DataFormat::kDetect;
  std::string label = "label";
  std::optional<double> positive_from;
  std::vector<std::string> ignored;
  std::string slots = {};  // The path of Paddle's description of MultiSlot files.
  std::string id_column = {};
  std::string watched_column = {};
};

// Calls `visit` with each example of each file, in order, and with the bytes read so far. `visit`
// may swap the example's contents out.
Status ForEachExample(const DataOptions& options,
                      absl::FunctionRef<Status(Example&, uint64_t bytes_read)> visit);

}  // namespace sparsekv
