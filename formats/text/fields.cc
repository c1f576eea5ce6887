#include "formats/text/fields.h"

#include <fast_float/fast_float.h>
#include <fmt/ranges.h>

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
  const auto plain = [](char c) { return c > ' ' && c <= '~'; };
  if (text.empty() || (plain(text.front()) && plain(text.back()))) return text;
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

std::string_view WithoutZeroFraction(std::string_view text) {
  const size_t point = text.find_last_not_of('0');
  if (point == std::string_view::npos || (text[point] != '.' && text[point] != ',')) return text;
  const size_t zeros = text.size() - point - 1;
  const size_t sign = text.starts_with('-') || text.starts_with('+') ? 1 : 0;
  // Three zeros may be thousands. Only up to 15 digits is a float64 sure to be exact.
  const bool whole =
      zeros != 0 && zeros != 3 && point - sign <= 15 && ParseCount(text.substr(sign, point - sign));
  return whole ? text.substr(0, point) : text;
}

std::optional<Key> ParseId(std::string_view text) {
  if (const std::optional<Key> plain = ParseCount(text)) return plain;
  text = WithoutZeroFraction(Trim(text));
  if (!text.starts_with('-')) return ParseCount(text.substr(text.starts_with('+') ? 1 : 0));
  return ParseWhole<int64_t>(text);
}

bool RoundedBySpreadsheet(std::string_view text) {
  if (text.size() < 5 || text[text.size() - 3] != '+') return false;
  // pandas rounds long ids too, once their column has had a gap. It writes 1.2345678901234568e+17.
  const double size = std::abs(ParseNumber(text).value_or(0));
  return text[text.size() - 4] == 'E' ? size >= 1e11 : size >= 1e16 && text.size() > 15;
}

std::optional<std::string> InPlainDigits(std::string_view text) {
  // numpy.savetxt writes 12 as 1.200000000000000000e+01, with more digits than could be lost.
  const std::optional<double> number = text.size() >= 24 ? ParseNumber(text) : std::nullopt;
  if (number && std::abs(*number) < 1e15 && *number == std::floor(*number) &&
      text.find_first_of("eE.,") != std::string_view::npos)
    return std::to_string(static_cast<int64_t>(*number));
  // In UTF-8, the full-width digits are EF BC 90 to EF BC 99.
  std::string digits;
  for (; text.size() >= 3 && text.starts_with("\xef\xbc"); text.remove_prefix(3))
    digits += static_cast<char>(text[2] - '\x90' + '0');
  return text.empty() && ParseCount(digits) ? std::optional(digits) : std::nullopt;
}

StatusOr<Key> ParseKey(std::string_view text, KeyKind kind) {
  if (text.empty()) return InvalidArgument("the key is empty");
  if (kind == KeyKind::kText) return HashText(text);
  if (const std::optional<Key> id = ParseId(text)) return *id;
  if (const std::optional<Key> id = ParseId(InPlainDigits(text).value_or(""))) return *id;
  const std::optional<double> number = ParseNumber(text);
  if (!number || text.find_first_of("eE.,") == std::string_view::npos) {
    return InvalidArgument(
        "the key {} is not a 64-bit integer; if the keys are texts, use --keys text",
        Excerpt(text));
  }
  if (std::abs(*number) >= 1e11) {
    return InvalidArgument(
        "the key {} looks like an id that a spreadsheet has rounded; export the column as text",
        Excerpt(text));
  }
  return InvalidArgument("the key {} is a number, and not written as an integer", Excerpt(text));
}

bool IsIndexName(std::string_view name) {
  const std::string lower = LowerCase(name);
  return lower.empty() || lower == "index" || lower.starts_with("unnamed: 0") ||
         lower.starts_with("__index_level_");
}

char ClosingBracket(std::string_view text) {
  return text.starts_with('[')   ? ']'
         : text.starts_with('{') ? '}'
         : text.starts_with('(') ? ')'
                                 : 0;
}

void SplitVector(std::string_view field, std::vector<std::string_view>& values) {
  field = Trim(field);
  const bool bracketed = ClosingBracket(field) != 0 && field.ends_with(ClosingBracket(field));
  if (bracketed) field = field.substr(1, field.size() - 2);
  // The commas are decimal ones in "0,5", "0,5 1,5" and "[0,5;1,5]". `gap` looks for a space or a
  // semicolon after a digit, as the last two have.
  const auto gap = [&] {
    return std::ranges::adjacent_find(field, [](char before, char c) {
             return (c == ' ' || c == ';') && before >= '0' && before <= '9';
           }) != field.end();
  };
  const auto twice = [&](char c) { return field.find(c) != field.rfind(c); };
  const bool commas = twice('.') || ((bracketed || twice(',')) && !gap());
  const auto separates = [&](char c) {
    return c == ' ' || (c >= '\t' && c <= '\r') || c == ';' || (commas && c == ',');
  };
  values.clear();
  for (const char* at = field.begin();
       (at = std::find_if_not(at, field.end(), separates)) != field.end(); at = values.back().end())
    values.emplace_back(at, std::find_if(at, field.end(), separates));
}

bool IsVector(std::string_view field, bool bare) {
  const char closing = ClosingBracket(field);
  const bool bracketed = closing != 0 && field.ends_with(closing);
  if (!bracketed && !bare) return false;
  std::vector<std::string_view> values;
  SplitVector(field, values);
  // An accountant's "(1.5)" is no vector.
  const size_t fewest = bracketed && closing != ')' ? 1 : 2;
  // NumPy prints "..." for the middle of a long array. The reader reports that.
  return values.size() >= fewest && std::ranges::all_of(values, [&](auto value) {
           return ParseFloat(value) || (bracketed && values.size() > 1 && value == "...");
         });
}

bool IsFormula(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of('\''), text.size()));
  if (text.find_first_of("=+-@") != 0) return false;
  // Tokens such as "-", "==" and "@user" call nothing, so they stay as they are.
  return std::ranges::any_of(text, [](unsigned char c) { return std::isalnum(c) != 0; }) &&
         (text[0] == '=' || text.find_first_of("(|!") != std::string_view::npos);
}

void AppendQuoted(std::string_view text, std::string& out) {
  out += '"';
  for (const char c : text) out.append(c == '"' ? 2 : 1, c);
  out += '"';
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

std::string ListSome(std::span<const std::string> items) {
  const size_t shown = std::min<size_t>(items.size(), 12);
  const std::string list = fmt::format("{}", fmt::join(items.first(shown), ", "));
  return shown == items.size() ? list : fmt::format("{} and {} more", list, items.size() - shown);
}

std::string ListExcerpts(std::vector<std::string> texts) {
  std::ranges::transform(texts, texts.begin(), Excerpt);
  return ListSome(texts);
}

}  // namespace sparsekv
