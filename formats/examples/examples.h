// Labelled examples from CSV, Criteo-format and MultiSlot files. docs/command-line.md describes
// them.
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
  // The features of DataOptions::watched_column are [first, second).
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

// Streams the files in order. `visit` may take the example's contents, and also gets the bytes
// read so far.
Status ForEachExample(const DataOptions& options,
                      absl::FunctionRef<Status(Example&, uint64_t bytes_read)> visit);

}  // namespace sparsekv
