// How a sparse variable's weight norms and ages are spread.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "base/status.h"
#include "sparsekv/store.h"

namespace sparsekv {

// A scan's order has nothing to do with the rows, so its first ones are a fair sample.
inline constexpr uint64_t kSampledRows = 100'000;

// Adds "norms", and "ages" if rows have them. Each is a list of bins with "from", "to" and "rows".
Status AddHistograms(Store& store, const std::string& name, const VariableSpec& spec,
                     nlohmann::ordered_json& report);
void PrintHistogram(const nlohmann::ordered_json& bins);

}  // namespace sparsekv
