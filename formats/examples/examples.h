// Reads labelled training examples from files of any format that `sparsekv train` takes.
// docs/training-files.md describes the formats.
#pragma once

#include <absl/functional/function_ref.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "sparsekv/spec.h"

namespace sparsekv {

struct Example {
  bool positive = false;
  std::vector<Key> features;
  // Each feature's value. It may be shorter than `features`, and the rest then have the value 1.
  std::vector<float> values = {};
  std::string id = {};  // From DataOptions::id_column.
  // The range of `features`, [first, second), that comes from DataOptions::watched_column.
  std::pair<uint32_t, uint32_t> watched = {0, 0};

  float value(size_t feature) const { return feature < values.size() ? values[feature] : 1; }
};

enum class DataFormat : uint8_t { kDetect, kCsv, kCriteo, kMultiSlot, kLibSvm, kLibFfm, kSlots };

struct DataOptions {
  std::vector<std::string> files;
  DataFormat format = DataFormat::kDetect;
  std::string label = "label";
  std::optional<double> positive_from;
  std::vector<std::string> ignored;
  std::string slots = {};  // The path of Paddle's description of MultiSlot files.
  std::string id_column = {};
  std::string watched_column = {};
  std::vector<std::string> columns = {};  // Names for the columns of a delimited file.
  std::vector<std::string> numeric = {};  // The columns or slots that hold numbers, and not ids.
};

// Calls `visit` with each example of each file, in order, and with the bytes read so far. `visit`
// may swap the example's contents out. Before a file's examples, `describe` is told how it is read.
Status ForEachExample(
    const DataOptions& options, absl::FunctionRef<Status(Example&, uint64_t bytes_read)> visit,
    const std::function<void(const std::string& path, const std::string& how)>& describe = nullptr);

}  // namespace sparsekv
