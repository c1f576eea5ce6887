// Turns single fields into labels and features, in the same way for every format.
#pragma once

#include "formats/examples/examples.h"
#include "formats/text/fields.h"

namespace sparsekv {

// A number, or true or false.
std::optional<double> LabelValue(std::string_view field);
// Whether the label is positive. Without `positive_from` it must be 0 or 1, or -1 if
// `may_be_signed`.
StatusOr<bool> ParseLabel(std::string_view field, std::optional<double> positive_from,
                          bool may_be_signed = false);

// Features of different columns differ, since each column's name seeds their hashes. Names, unlike
// positions, let files order their columns differently.
uint64_t SeedOf(std::string_view column);

void AddValue(Key feature, float value, Example& example);

// Adds a quantity of any scale, such as an age or a price, as the two nearest points of a
// logarithmic grid, weighted by their closeness. The model thus learns a curve of any shape, and
// needs no statistics of the data that a later file might contradict.
void AddNumber(double number, uint64_t seed, Example& example);

}  // namespace sparsekv
