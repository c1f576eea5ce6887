#include "formats/tables/text_layout.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "formats/text/csv_reader.h"

namespace sparsekv {
namespace {

// In order of preference for a tie. Thus "1;0,5" is split at the semicolon, and has a decimal
// comma.
constexpr std::string_view kDelimiters = "\t;|, ";
constexpr auto kKeyNames =
    std::to_array<std::string_view>({"key", "keys", "id", "token", "word", "feasign"});

bool IsKeyName(std::string_view field) {
  const std::string name = LowerCase(Trim(field));
  return std::ranges::count(kKeyNames, name) != 0 || name.ends_with("_id");
}

// What data frames call their row numbers.
bool IsIndexName(std::string_view field) {
  return field.empty() || field == "index" || field == "Unnamed: 0";
}

// Whether the fields are 0, 1, 2... or 1, 2, 3..., as a data frame's default column names are. A
// key's name, and text in the first field, do not count.
bool CountsUp(Fields fields) {
  std::optional<uint64_t> last;
  for (size_t i = 0; i < fields.size(); ++i) {
    if (IsKeyName(fields[i]) || (i == 0 && !ParseFloat(fields[0]))) continue;
    const std::optional<uint64_t> number = ParseCount(fields[i]);
    if (!number || (last ? *number != *last + 1 : *number > 1)) return false;
    last = number;
  }
  return true;
}

// What one line looks like under one delimiter.
struct Line {
  enum class Kind : uint8_t { kOther, kHeader, kRow };

  Kind kind = Kind::kOther;
  size_t width = 0;  // The number of fields.
  // For a header: how many fields are named like a key, and which field is the key.
  size_t key_names = 0;
  size_t key_field = 0;
  bool has_index = false;
  // See CountsUp. Such a line could be a header or a row.
  bool counts_up = false;
  // For a row: whether its first value has a decimal point.
  bool has_points = false;
  // For a row: whether its key ends in another delimiter and a value, as in "cat 0.5,0.25".
  bool key_ends_in_value = false;
  // Set if the line is two integers, which may be word2vec's header: {rows, dim}.
  std::optional<std::pair<uint64_t, uint64_t>> counts = std::nullopt;
};

Line Classify(Fields fields, char delimiter, KeyKind keys) {
  const size_t numbers =
      std::ranges::count_if(fields, [](auto field) { return ParseFloat(field).has_value(); });
  if (numbers == 0 && fields.size() > 2 && fields[0] == "#") fields = fields.subspan(1);
  Line line{.width = fields.size()};
  if (fields.size() < 2) return line;
  line.key_names = std::ranges::count_if(fields, IsKeyName);
  line.counts_up = CountsUp(fields);
  const bool named = line.key_names != 0 || IsIndexName(fields[0]) ||
                     (keys == KeyKind::kId && !ParseFloat(fields[0]) && fields.size() > 2);
  // A header's names differ. Equal neighbours suggest a row of missing values, such as "NA,NA".
  const bool distinct = std::ranges::adjacent_find(fields) == fields.end();
  if ((numbers == 0 && distinct) || (delimiter != ' ' && named && line.counts_up)) {
    line.kind = Line::Kind::kHeader;
    line.key_field = static_cast<size_t>(std::ranges::find_if(fields, IsKeyName) - fields.begin()) %
                     fields.size();
    line.has_index = line.key_field != 0 && IsIndexName(fields[0]);
  } else if (numbers + 1 >= fields.size() && (delimiter != ' ' || ParseFloat(fields.back()))) {
    line.kind = Line::Kind::kRow;
    line.has_points = fields[1].find('.') != std::string_view::npos;
    const size_t cut = fields[0].find_last_of(kDelimiters);
    const std::string_view end = cut == std::string_view::npos ? "" : fields[0].substr(cut + 1);
    line.key_ends_in_value = end.find('.') != std::string_view::npos && ParseFloat(end);
  }
  const auto rows = ParseCount(fields[0]);
  const auto dim = ParseCount(fields[1]);
  if (fields.size() == 2 && rows && dim) line.counts = {*rows, *dim};
  return line;
}

// What the file's first lines look like under one delimiter.
struct Reading {
  char delimiter = ' ';
  std::vector<Line> lines;
  size_t width = 0;   // The commonest width among the rows.
  size_t rows = 0;    // How many rows have that width.
  size_t widest = 0;  // The width of the widest header.

  // The best delimiter gives the most rows of equal width, and then the widest rows.
  auto merit() const { return std::tuple(rows, width, widest); }
};

Reading ReadAs(std::span<const std::string> lines, char delimiter, KeyKind keys) {
  Reading reading{delimiter};
  Splitter splitter(/*of_tokens=*/true);
  std::map<size_t, size_t> rows_by_width;
  for (const std::string& text : lines) {
    const Line& line = reading.lines.emplace_back(
        splitter.Split(text, delimiter)
            ? Classify(WithoutTrailingBlanks(splitter.fields()), delimiter, keys)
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

Fields WithoutTrailingBlanks(Fields fields) {
  while (!fields.empty() && Trim(fields.back()).empty()) fields = fields.first(fields.size() - 1);
  return fields;
}

StatusOr<TextLayout> FindLayout(std::span<const std::string> lines, const FileOptions& options) {
  const FileKind kind = options.kind;
  const std::string_view delimiters = kind == FileKind::kDetect ? kDelimiters
                                      : kind == FileKind::kTsv  ? "\t"
                                      : kind == FileKind::kCsv  ? kDelimiters.substr(0, 4)
                                                                : " ";
  std::optional<Reading> best;
  for (const char delimiter : delimiters) {
    Reading reading = ReadAs(lines, delimiter, options.keys);
    // Headers break a tie only if there are no rows. A header's names may contain spaces, which
    // would favour the space as the delimiter.
    if (reading.rows != 0) reading.widest = 0;
    if (!best || reading.merit() > best->merit()) best = std::move(reading);
  }
  if (!best) return TextLayout();
  const std::vector<Line>& all = best->lines;
  const auto first_row = std::ranges::find_if(all, [&](const Line& line) {
    return line.kind == Line::Kind::kRow && line.width == best->width;
  });
  TextLayout layout{.delimiter = best->delimiter, .dim = best->width - 1};
  if (first_row == all.end()) {
    const auto first = std::ranges::find_if(all, [](const Line& line) { return line.width != 0; });
    layout.dim = first == all.end() ? 0 : first->width - 1;
  }

  const bool spaced = layout.delimiter == ' ';
  const auto is_row = [](const Line& line) {
    return line.kind == Line::Kind::kRow && !line.counts;
  };
  auto rows = all | std::views::filter(is_row);
  if (!rows.empty() && std::ranges::all_of(rows, &Line::key_ends_in_value))
    return InvalidArgument("line {}: its key and its values are not parted by the same delimiter",
                           first_row - all.begin() + 1);

  // Choose the header among the lines before the first row. The best is as wide as the rows, and
  // names a key. Only lines above a header are skipped as titles; any other odd line may be a
  // damaged row, which the reader should report.
  int best_fit = 0;
  for (auto line = all.begin(); line != all.end() && line <= first_row; ++line) {
    const size_t above = line - all.begin() + 1;
    if (line->counts && kind != FileKind::kGlove && (spaced || line != first_row))
      return TextLayout{layout.delimiter, above, line->counts->second, line->counts->first};
    const bool as_wide = line->width == best->width;
    const bool named = line->key_names != 0;
    const int fit = as_wide                            ? (named ? 4 : 3)
                    : named                            ? 2
                    : spaced || first_row == all.end() ? 0
                                                       : 1;
    if (line->kind != Line::Kind::kHeader || fit <= best_fit ||
        (spaced && !as_wide && first_row != all.end()))
      continue;
    if (line->key_names > 1)
      return InvalidArgument("line {}: more than one column has the name of a key", above);
    best_fit = fit;
    layout = {layout.delimiter, above,           line->width - (line->has_index ? 2 : 1),
              std::nullopt,     line->key_field, line->has_index};
  }
  if (best_fit == 0 && all.end() - first_row > 1 && first_row->counts_up && first_row->width > 2 &&
      first_row[1].has_points && kind != FileKind::kGlove) {
    return InvalidArgument(
        "line {}: it may be a header or a row; name a header's first column key, or write a row's "
        "values with decimal points",
        first_row - all.begin() + 1);
  }
  return layout;
}

}  // namespace sparsekv
