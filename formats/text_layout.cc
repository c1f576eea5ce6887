#include "formats/text_layout.h"

#include <algorithm>
#include <array>

#include "formats/csv_reader.h"

namespace sparsekv {
namespace {

// The first wins a tie: "1;0,5" is not comma-separated.
constexpr std::string_view kDelimiters = "\t;|, ";
constexpr std::array<std::string_view, 5> kKeyNames{"key", "id", "token", "word", "feasign"};

bool IsKeyName(std::string_view field) {
  return std::ranges::count(kKeyNames, LowerCase(Trim(field))) != 0;
}

// Such as a data frame's "key,0,1,2".
bool NumbersItsColumns(Fields fields, KeyKind keys) {
  const size_t first = fields[0].empty() && fields.size() > 2 && IsKeyName(fields[1]) ? 2 : 1;
  if (!fields[0].empty() && !IsKeyName(fields[0]) &&
      (keys == KeyKind::kText || ParseNumber(fields[0]) || fields.size() < 3))
    return false;
  const uint64_t start = fields[first] == "1" ? 1 : 0;
  for (size_t i = first; i < fields.size(); ++i) {
    if (ParseCount(fields[i]) != start + i - first) return false;
  }
  return true;
}

struct Line {
  enum class Kind : uint8_t { kOther, kHeader, kRow };

  Kind kind = Kind::kOther;
  size_t width = 0;
  size_t key_field = 0;
  bool has_index = false;
  std::optional<std::pair<uint64_t, uint64_t>> counts = std::nullopt;
};

Line Classify(Fields fields, char delimiter, KeyKind keys) {
  Line line{.width = fields.size()};
  if (fields.size() < 2) return line;
  const size_t numbers =
      std::ranges::count_if(fields, [](auto field) { return ParseFloat(field).has_value(); });
  if (numbers == 0 || (delimiter != ' ' && NumbersItsColumns(fields, keys))) {
    line.kind = Line::Kind::kHeader;
    line.key_field = static_cast<size_t>(std::ranges::find_if(fields, IsKeyName) - fields.begin()) %
                     fields.size();
    line.has_index = line.key_field != 0 && fields[0].empty();
  } else if (numbers + 1 >= fields.size() && (delimiter != ' ' || ParseFloat(fields.back()))) {
    line.kind = Line::Kind::kRow;
  }
  const auto rows = ParseCount(fields[0]);
  const auto dim = ParseCount(fields[1]);
  if (fields.size() == 2 && rows && dim) line.counts = {*rows, *dim};
  return line;
}

struct Reading {
  char delimiter = ' ';
  std::vector<Line> lines;
  size_t width = 0;  // Of most rows.
  size_t rows = 0;   // Of that width.
  size_t widest = 0;

  // "1 0,5" is a row of two fields under a comma, and "1, 0.5, 2" one of three under a space.
  auto merit() const { return std::tuple(rows, width, widest); }
};

Reading ReadAs(std::span<const std::string> lines, char delimiter, KeyKind keys) {
  Reading reading{delimiter};
  Splitter splitter(/*of_tokens=*/true);
  std::map<size_t, size_t> rows_by_width;
  for (const std::string& text : lines) {
    const Line& line = reading.lines.emplace_back(
        splitter.Split(text, delimiter) ? Classify(Filled(splitter.fields()), delimiter, keys)
                                        : Line{.width = 1});
    if (line.kind == Line::Kind::kRow) ++rows_by_width[line.width];
    if (line.kind == Line::Kind::kHeader) reading.widest = std::max(reading.widest, line.width);
  }
  for (const auto& [width, rows] : rows_by_width) {
    if (rows >= reading.rows) std::tie(reading.width, reading.rows) = std::pair(width, rows);
  }
  return reading;
}

}  // namespace

Fields Filled(Fields fields) {
  while (!fields.empty() && Trim(fields.back()).empty()) fields = fields.first(fields.size() - 1);
  return fields;
}

TextLayout FindLayout(std::span<const std::string> lines, const FileOptions& options) {
  const FileKind kind = options.kind;
  const std::string_view delimiters = kind == FileKind::kDetect ? kDelimiters
                                      : kind == FileKind::kTsv  ? "\t"
                                      : kind == FileKind::kCsv  ? kDelimiters.substr(0, 4)
                                                                : " ";
  std::optional<Reading> best;
  for (const char delimiter : delimiters) {
    Reading reading = ReadAs(lines, delimiter, options.keys);
    // Only the order settles a tie between rows, since a header's names may have spaces.
    if (reading.rows != 0) reading.widest = 0;
    if (!best || reading.merit() > best->merit()) best = std::move(reading);
  }
  if (!best) return {};
  const std::vector<Line>& all = best->lines;
  const auto first_row = std::ranges::find_if(all, [&](const Line& line) {
    return line.kind == Line::Kind::kRow && line.width == best->width;
  });
  TextLayout layout{.delimiter = best->delimiter, .dim = best->width - 1};
  if (first_row == all.end()) {
    const auto first = std::ranges::find_if(all, [](const Line& line) { return line.width != 0; });
    layout.dim = first == all.end() ? 0 : first->width - 1;
  }

  // Only lines above a header are titles. Elsewhere they may be damaged rows.
  for (auto line = all.begin(); line != all.end() && line <= first_row; ++line) {
    const bool spaced = layout.delimiter == ' ';
    const size_t above = line - all.begin() + 1;
    if (line->counts && kind != FileKind::kGlove && (spaced || line != first_row)) {
      return {layout.delimiter, above, line->counts->second, line->counts->first};
    }
    if (line->kind == Line::Kind::kHeader &&
        (first_row == all.end() || line->width == best->width || !spaced)) {
      layout = {layout.delimiter, above,           line->width - (line->has_index ? 2 : 1),
                std::nullopt,     line->key_field, line->has_index};
    }
  }
  return layout;
}

}  // namespace sparsekv
