#include "base/sizes.h"

#include <cctype>
#include <charconv>
#include <cmath>

namespace sparsekv {
namespace {

constexpr std::string_view kPrefixes = "KMGTP";

}  // namespace

StatusOr<uint64_t> ParseSize(std::string_view text) {
  double number = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), number, std::chars_format::fixed);
  std::string unit;
  for (const unsigned char c : std::string_view(parsed.ptr, text.end())) {
    if (c != ' ') unit += static_cast<char>(std::toupper(c));
  }
  const size_t power = unit.empty() ? 0 : kPrefixes.find(unit[0]) + 1;
  if (power != 0) unit.erase(0, 1);
  const double bytes = number * std::pow(unit == "B" ? 1000 : 1024, power);
  const bool known_unit = unit.empty() || unit == "B" || (power != 0 && unit == "IB");
  if (parsed.ec == std::errc() && known_unit && bytes >= 1 && bytes < 0x1p63)
    return static_cast<uint64_t>(bytes);
  return InvalidArgument("\"{}\" is not a size, such as 512MiB or 8GiB", text);
}

std::string FormatSize(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  auto scaled = static_cast<double>(bytes) / 1024;
  size_t prefix = 0;
  for (; scaled >= 1024 && prefix + 1 < kPrefixes.size(); ++prefix) scaled /= 1024;
  return fmt::format("{:.1f} {}iB", scaled, kPrefixes[prefix]);
}

std::string FormatCount(uint64_t count) {
  std::string digits = std::to_string(count);
  for (size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, ",");
  return digits;
}

}  // namespace sparsekv
