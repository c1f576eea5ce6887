#include "formats/text/fields.h"

#include <fast_float/fast_float.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "sparsekv/store.h"

namespace sparsekv {
namespace {

template <typename Number>
std::optional<Number> ParseReal(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number number = 0;
  for (const char point : {'.', ','}) {
    const auto parsed = fast_float::from_chars_advanced(
        text.begin(), text.end(), number,
        fast_float::parse_options(fast_float::chars_format::general, point));
    // A number out of range is accepted, as zero or infinity.
    if (parsed.ec != std::errc::invalid_argument && parsed.ptr == text.end() &&
        !text.ends_with(','))
      return number;
  }
  return std::nullopt;
}

template <typename Integer>
std::optional<Integer> ParseWhole(std::string_view text) {
  Integer number = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), number);
  return parsed.ec == std::errc() && parsed.ptr == text.end() ? std::optional(number)
                                                              : std::nullopt;
}

}  // namespace

std::string_view Trim(std::string_view text) {
  constexpr std::string_view kNoBreakSpace = "\xc2\xa0";
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    if (text.starts_with(' ') || text.starts_with('\t')) text.remove_prefix(1);
    if (text.ends_with(' ') || text.ends_with('\t')) text.remove_suffix(1);
    if (text.starts_with(kNoBreakSpace)) text.remove_prefix(kNoBreakSpace.size());
    if (text.ends_with(kNoBreakSpace)) text.remove_suffix(kNoBreakSpace.size());
  }
  return text;
}

void SplitWords(std::string_view line, std::vector<std::string_view>& words) {
  words.clear();
  // The start and end of each word, alternately. They are collected without branches, since a
  // branch at each edge would often be mispredicted.
  std::array<const char*, 256> edges;
  size_t count = 0;
  for (const char* next = line.begin(); next != line.end();) {
    const char* const stop = next + std::min<size_t>(line.end() - next, edges.size() - 2);
    for (bool inside = count == 1; next != stop; ++next) {
      const bool letter =
          (*next != ' ') & (*next != '\t');  // NOLINT(readability-implicit-bool-conversion)
      edges[count] = next;
      count += std::exchange(inside, letter) != letter ? 1 : 0;
    }
    for (size_t i = 0; i + 1 < count; i += 2) words.emplace_back(edges[i], edges[i + 1]);
    if (count % 2 == 1) edges[0] = edges[count - 1];
    count %= 2;
  }
  if (count == 1) words.emplace_back(edges[0], line.end());
}

std::optional<double> ParseNumber(std::string_view text) {
  const std::optional<double> number = ParseReal<double>(text);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

std::optional<float> ParseFloat(std::string_view text) {
  const std::optional<float> number = ParseReal<float>(text);
  return number ? number : ParseReal<float>(Trim(text));
}

std::optional<uint64_t> ParseCount(std::string_view text) {
  if (text.empty() || text.size() > std::numeric_limits<uint64_t>::digits10)
    return ParseWhole<uint64_t>(text);
  // So few digits cannot overflow, and checking for overflow takes most of from_chars' time.
  uint64_t count = 0;
  for (const char c : text) {
    if (c < '0' || c > '9') return std::nullopt;
    count = 10 * count + (c - '0');
  }
  return count;
}

std::optional<Key> ParseId(std::string_view text) {
  if (const std::optional<Key> plain = ParseCount(text)) return plain;
  text = Trim(text);
  // Accept "123.0", which is an id that has been through a float64. Only up to 15 digits is that
  // sure to be exact.
  if (text.size() <= 17 && (text.ends_with(".0") || text.ends_with(",0"))) text.remove_suffix(2);
  if (!text.starts_with('-')) return ParseCount(text.substr(text.starts_with('+') ? 1 : 0));
  return ParseWhole<int64_t>(text);
}

bool RoundedBySpreadsheet(std::string_view text) {
  return text.size() >= 5 && text.substr(text.size() - 4).starts_with("E+") &&
         ParseNumber(text).value_or(0) >= 1e11;
}

StatusOr<Key> ParseKey(std::string_view text, KeyKind kind) {
  if (text.empty()) return InvalidArgument("the key is empty");
  if (kind == KeyKind::kText) return HashText(text);
  if (const std::optional<Key> id = ParseId(text)) return *id;
  if (ParseNumber(text).value_or(0) >= 1e11 &&
      text.find_first_of("eE.,") != std::string_view::npos) {
    return InvalidArgument(
        "the key {} looks like an id that a spreadsheet has rounded; export the column as text",
        Excerpt(text));
  }
  return InvalidArgument("the key {} is not a 64-bit integer; to hash text keys, use --keys text",
                         Excerpt(text));
}

void AppendFloat(float value, std::string& out) {
  std::array<char, 32> digits{};
  const std::string_view text(digits.begin(),
                              std::to_chars(digits.begin(), digits.end(), value).ptr);
  out += text;
  // Write "1.0" and not "1", so that no reader takes a row for a header of integers.
  if (std::ranges::all_of(text, [](char c) { return c == '-' || (c >= '0' && c <= '9'); }))
    out += ".0";
}

std::string LowerCase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

std::string Excerpt(std::string_view text) {
  constexpr size_t kShown = 60;
  std::string shown(text.substr(0, kShown));
  std::ranges::replace_if(shown, [](unsigned char c) { return c < 0x20 || c == 0x7f; }, '?');
  return fmt::format("\"{}{}\"", shown, text.size() > kShown ? "..." : "");
}

}  // namespace sparsekv
