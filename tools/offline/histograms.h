// The histograms of weight norms and ages that `sparsekv inspect` shows.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "base/status.h"
#include "sparsekv/store.h"

namespace sparsekv {

// The histograms cover at most this many rows. A scan goes in hash order, so its first rows are a
// fair sample.
inline constexpr uint64_t kSampledRows = 100'000;

// Adds "norms" to `report`, and "ages" if rows have ages. Each is a list of bins with "from", "to"
// and "rows".
Status AddHistograms(Store& store, const std::string& name, const VariableSpec& spec,
                     nlohmann::ordered_json& report);
void PrintHistogram(const nlohmann::ordered_json& bins);

}  // namespace sparsekv
