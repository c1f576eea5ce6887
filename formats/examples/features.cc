#include "formats/examples/features.h"

#include <algorithm>
#include <cmath>

#include "base/hash.h"

namespace sparsekv {
namespace {

// The grid is even below kSmallNumber. Above it, each point is 28% larger than the last.
constexpr double kSmallNumber = 0.01;
constexpr double kPointsPerLogUnit = 4;
constexpr double kLargestNumber = 1e300;

}  // namespace

std::optional<double> LabelValue(std::string_view field) {
  if (const std::optional<double> number = ParseNumber(field)) return number;
  const std::string word = LowerCase(field);
  if (word != "true" && word != "false") return std::nullopt;
  return word == "true" ? 1 : 0;
}

StatusOr<bool> ParseLabel(std::string_view field, std::optional<double> positive_from,
                          bool may_be_signed) {
  const std::optional<double> number = LabelValue(field);
  if (!number) return InvalidArgument("the label {} is not a number", Excerpt(field));
  if (!positive_from && *number != 0 && *number != 1 && !(may_be_signed && *number == -1)) {
    return InvalidArgument(
        "the label is {}, not 0 or 1; say with --positive-from which values are positive",
        Excerpt(field));
  }
  return *number >= positive_from.value_or(1);
}

uint64_t SeedOf(std::string_view column) { return HashBytes(AsBytes(column)); }

void AddValue(Key feature, float value, Example& example) {
  if (value != 1) {
    example.values.resize(example.features.size(), 1);
    example.values.push_back(value);
  }
  example.features.push_back(feature);
}

void AddNumber(double number, uint64_t seed, Example& example) {
  const double place =
      kPointsPerLogUnit *
      std::asinh(std::clamp(number, -kLargestNumber, kLargestNumber) / kSmallNumber);
  const auto below = static_cast<int64_t>(std::floor(place));
  const auto share_above = static_cast<float>(place - static_cast<double>(below));
  AddValue(HashBytes(BytesOf(below), seed), 1 - share_above, example);
  if (share_above != 0) AddValue(HashBytes(BytesOf(below + 1), seed), share_above, example);
}

}  // namespace sparsekv
