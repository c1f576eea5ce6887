#include "formats/tables/text_layout.h"

#include <algorithm>
#include <ranges>

namespace sparsekv {
namespace {

// In order of preference for a tie. Thus "1;0,5" is split at the semicolon, and has a decimal
// comma.
constexpr std::string_view kDelimiters = "\t;|, ";
constexpr size_t kSampleLines = 100;

bool NamesKey(std::string_view field, const FileOptions& options) {
  return IsKeyName(field) || (!field.empty() && !ParseFloat(field) && field != kNoKeyColumn &&
                              LowerCase(field) == LowerCase(options.key_column));
}

bool WantsNoKeys(const FileOptions& options) {
  return options.key_column == kNoKeyColumn ||
         (options.key_column.empty() && !options.names.empty());
}

// Whether the fields are 0, 1, 2... or 1, 2, 3..., as a data frame's default column names are. A
// key's name, and text in the first field, do not count.
bool CountsUp(Fields fields, const FileOptions& options) {
  std::optional<uint64_t> last;
  for (size_t i = 0; i < fields.size(); ++i) {
    if (NamesKey(fields[i], options) || (i == 0 && !ParseFloat(fields[0]))) continue;
    const std::optional<uint64_t> number = ParseCount(fields[i]);
    if (!number || (last ? *number != *last + 1 : *number > 1)) return false;
    last = number;
  }
  return true;
}

bool IsNumber(std::string_view field) { return ParseFloat(field).has_value(); }

bool IsDecimal(std::string_view field) {
  return field.find('.') != std::string_view::npos && ParseFloat(field);
}

// Whether a field has the whole row. Without brackets it must be the last, and no other field may
// look like a weight, since a row of numbers may mix tabs and spaces.
bool HasVector(Fields fields, char delimiter) {
  if (delimiter == ' ' || fields.empty()) return false;
  const auto bracketed = [](auto field) { return IsVector(field, /*bare=*/false); };
  if (std::ranges::any_of(fields.subspan(1), bracketed)) return true;
  if (bracketed(fields[0])) return std::ranges::none_of(fields, IsDecimal);
  return fields.size() > 1 && IsVector(fields.back(), /*bare=*/true) &&
         (delimiter != ',' || fields.back().find('.') != std::string_view::npos) &&
         std::ranges::none_of(fields.subspan(1), IsDecimal);
}

// What one line looks like under one delimiter.
struct Line {
  enum class Kind : uint8_t { kOther, kHeader, kRow };

  Kind kind = Kind::kOther;
  size_t width = 0;  // The number of fields.
  bool names_key = false;
  // See CountsUp. Such a line could be a header or a row.
  bool counts_up = false;
  bool starts_at_zero = false;
  bool has_vector = false;
  // For a row: whether its first field, and its second, have a decimal point.
  bool starts_with_point = false;
  bool has_points = false;
  // For a row: whether its key ends in another delimiter and a value, as in "cat 0.5,0.25".
  bool key_ends_in_value = false;
  // Set if the line is two integers, which may be word2vec's header: {rows, dim}.
  std::optional<std::pair<uint64_t, uint64_t>> counts = std::nullopt;
};

Fields FieldsOf(std::string_view text, Splitter& splitter) {
  if (!splitter.Split(text)) splitter.SplitLiterally(text);
  const Fields fields = WithoutTrailingBlanks(splitter.fields());
  // numpy.savetxt puts "# " before a header.
  const bool commented =
      fields.size() > 2 && fields[0] == "#" && std::ranges::none_of(fields, IsNumber);
  return fields.subspan(commented ? 1 : 0);
}

Line Classify(Fields fields, char delimiter, const FileOptions& options) {
  Line line{.width = fields.size(), .has_vector = HasVector(fields, delimiter)};
  std::vector<std::string_view> words(fields.begin(), fields.end());
  if (fields.size() == 1) SplitWords(fields[0], words);
  if (words.size() == 2 && ParseCount(words[0]) && ParseCount(words[1]))
    line.counts = {*ParseCount(words[0]), *ParseCount(words[1])};
  if (line.has_vector) line.kind = Line::Kind::kRow;
  if (fields.size() == 1 && WantsNoKeys(options) && ParseFloat(fields[0]))
    line.kind = Line::Kind::kRow;
  if (line.has_vector || fields.size() < 2) return line;

  const size_t numbers = std::ranges::count_if(fields, IsNumber);
  line.names_key = std::ranges::any_of(fields, [&](auto name) { return NamesKey(name, options); });
  line.counts_up = CountsUp(fields, options);
  line.starts_at_zero = fields[0] == "0";
  const bool named =
      line.names_key || IsIndexName(fields[0]) ||
      (options.key_kind() == KeyKind::kId && !ParseFloat(fields[0]) && fields.size() > 2);
  // A header's names differ. Equal neighbours suggest a row of missing values, such as "NA,NA".
  const bool distinct = std::ranges::adjacent_find(fields) == fields.end();
  // A data frame with several named columns, perhaps an index among them, and then 0, 1, 2...
  const size_t zero = std::ranges::find_if(fields, IsNumber) - fields.begin();
  const bool numbered_after_names = delimiter != ' ' && zero > 1 && numbers > 1 &&
                                    fields[zero] == "0" && CountsUp(fields.subspan(zero), options);
  // Between spaces, "id 1" is more likely a token and its value.
  const bool may_count =
      delimiter != ' ' || (fields.size() > 2 && options.kind != FileKind::kGlove);
  // What is left of "0,5;1,5" if it is cut at its decimal commas.
  const auto two_numbers = [](auto field) { return IsVector(field, /*bare=*/true); };
  if (delimiter == ',' && numbers + 1 == fields.size() &&
      std::ranges::any_of(fields.subspan(1), two_numbers))
    return line;
  // A row may have several texts, such as a title and a genre. A vector that is cut at its commas
  // looks like that too, but leaves a bracket or the true delimiter in the first field.
  const bool with_texts = std::ranges::count_if(fields, IsDecimal) > 1 &&
                          fields[0].find_first_of("\t;|,[{") == std::string_view::npos;
  const bool row = delimiter == ' ' ? numbers + 1 >= fields.size() && ParseFloat(fields.back())
                                    : numbers + 1 >= fields.size() || with_texts;
  if ((numbers == 0 && distinct) || (may_count && named && line.counts_up) ||
      numbered_after_names) {
    line.kind = Line::Kind::kHeader;
  } else if (row) {
    line.kind = Line::Kind::kRow;
    line.starts_with_point = ParseFloat(fields[0]) && !ParseId(fields[0]);
    line.has_points = fields[1].find('.') != std::string_view::npos;
    const size_t cut = fields[0].find_last_of(kDelimiters);
    const std::string_view end = cut == std::string_view::npos ? "" : fields[0].substr(cut + 1);
    line.key_ends_in_value =
        ParseFloat(end) && (end.find('.') != std::string_view::npos || fields[0][cut] == '\t');
  }
  return line;
}

// What the file's first lines look like under one delimiter.
struct Reading {
  char delimiter = ' ';
  std::vector<Line> lines;
  size_t width = 0;         // The commonest width among the rows.
  size_t rows = 0;          // How many rows have that width.
  bool of_vectors = false;  // Whether most of those have a vector in one field.
  size_t widest = 0;        // The width of the widest header, if there are no rows.

  // The best delimiter gives the most rows of equal width, then vectors, and then the widest rows.
  auto merit() const { return std::tuple(rows, of_vectors, width, widest); }
  bool IsRow(const Line& line) const {
    return line.kind == Line::Kind::kRow && line.width == width;
  }
};

Reading ReadAs(std::span<const std::string> lines, char delimiter, const FileOptions& options) {
  Reading reading{delimiter};
  Splitter splitter({.delimiter = delimiter, .of_tokens = true});
  std::map<size_t, size_t> rows_by_width;
  for (const std::string& text : lines) {
    const Line& line =
        reading.lines.emplace_back(Classify(FieldsOf(text, splitter), delimiter, options));
    if (line.kind == Line::Kind::kRow) ++rows_by_width[line.width];
    if (line.kind == Line::Kind::kHeader) reading.widest = std::max(reading.widest, line.width);
  }
  for (const auto& [width, rows] : rows_by_width) {
    if (rows >= reading.rows) std::tie(reading.width, reading.rows) = std::pair(width, rows);
  }
  const size_t vectors = std::ranges::count_if(
      reading.lines, [&](const Line& line) { return reading.IsRow(line) && line.has_vector; });
  reading.of_vectors = 2 * vectors > reading.rows;
  // A header's names may contain spaces, which would favour the space as the delimiter.
  if (reading.rows != 0) reading.widest = 0;
  return reading;
}

Reading BestReading(std::span<const std::string> lines, const FileOptions& options) {
  const FileKind kind = options.kind;
  const std::string_view delimiters = kind == FileKind::kDetect ? kDelimiters
                                      : kind == FileKind::kTsv  ? "\t"
                                      : kind == FileKind::kCsv  ? kDelimiters.substr(0, 4)
                                                                : " ";
  Reading best = ReadAs(lines, delimiters[0], options);
  for (const char delimiter : delimiters.substr(1)) {
    if (Reading reading = ReadAs(lines, delimiter, options); reading.merit() > best.merit())
      best = std::move(reading);
  }
  return best;
}

// The file's first lines. NumPy prints a long vector on many lines. Those are joined to their
// first, and left blank, so that every line keeps its number.
StatusOr<std::vector<std::string>> Sample(LineReader& reader) {
  const auto opens_vector = [](const std::string& line) {
    const size_t start = line.rfind("\"[");
    return start != std::string::npos &&
           line.find_first_of("\"\t", start + 1) == std::string::npos &&
           line.find(' ', start) != std::string::npos;
  };
  ASSIGN_OR_RETURN(std::vector<std::string> lines, reader.Preview(kSampleLines));
  if (std::ranges::none_of(lines, opens_vector)) return lines;
  ASSIGN_OR_RETURN(lines, reader.Preview(CsvReader::kMaxLinesPerRecord));
  for (size_t first = 0, next = 1; first < lines.size(); first = next++) {
    for (bool open = opens_vector(lines[first]); open && next < lines.size(); ++next) {
      open = lines[next].find('"') == std::string::npos;
      lines[first].append("\n").append(std::exchange(lines[next], {}));
    }
  }
  return lines;
}

struct Header {
  size_t line = 0;  // Counts from 1. It is 0 if the file has no header.
  bool of_counts = false;
};

// Chooses the header among the lines before the first row. The best is as wide as the rows, and
// names a key. Only lines above a header are skipped as titles; any other odd line may be a
// damaged row, which the reader should report.
StatusOr<Header> FindHeader(const Reading& reading, const FileOptions& options) {
  const std::vector<Line>& all = reading.lines;
  const auto is_row = [&](const Line& line) { return reading.IsRow(line); };
  const auto first_row = std::ranges::find_if(all, is_row);
  const size_t first_number = first_row - all.begin() + 1;
  auto rows = all | std::views::filter([](const Line& line) {
                return line.kind == Line::Kind::kRow && !line.counts;
              });
  if (!rows.empty() && std::ranges::all_of(rows, &Line::key_ends_in_value))
    return InvalidArgument(
        "line {}: its key and its values are not separated by the same delimiter", first_number);

  const bool spaced = reading.delimiter == ' ';
  Header header;
  int best_fit = 0;
  for (auto line = all.begin(); line != all.end() && line <= first_row; ++line) {
    const size_t number = line - all.begin() + 1;
    if (line->counts && options.kind != FileKind::kGlove && (spaced || line != first_row))
      return Header{number, true};
    const bool as_wide = line->width == reading.width;
    const int fit = as_wide                            ? (line->names_key ? 4 : 3)
                    : line->names_key                  ? 2
                    : spaced || first_row == all.end() ? 0
                                                       : 1;
    if (line->kind != Line::Kind::kHeader || fit <= best_fit ||
        (spaced && !as_wide && first_row != all.end()))
      continue;
    best_fit = fit;
    header.line = number;
  }
  if (header.line != 0 || first_row == all.end() || !first_row->counts_up ||
      options.kind == FileKind::kGlove)
    return header;
  const auto second_row = std::find_if(first_row + 1, all.end(), is_row);
  if (second_row == all.end() || !second_row->has_points) return header;
  // A data frame of weights alone, under the names 0, 1, 2...
  if (second_row->starts_with_point && first_row->starts_at_zero) return Header{first_number};
  if (first_row->width == 2) return header;
  return InvalidArgument(
      "line {}: it may be a header or a row; for a header, give its first name to --key-column, or "
      "change that name to key; for a row, write its values with decimal points",
      first_number);
}

// Completes a layout whose dialect and `lines_above` are set, for a file with word2vec's header.
Status UseCounts(const Reading& reading, const FileOptions& options, TextLayout& layout) {
  RETURN_IF_ERROR(CheckWidth(layout.dim));
  const bool keyed = !WantsNoKeys(options) || reading.width != layout.dim;
  if (keyed || !options.source.empty())
    RETURN_IF_ERROR(CheckNoChoice(options, "the file", "in word2vec's format"));
  layout.width = layout.dim + (keyed ? 1 : 0);
  layout.width_seen = std::ranges::any_of(
      reading.lines, [&](const Line& line) { return line.width == layout.width && !line.counts; });
  if (keyed) layout.columns.key = 0;
  for (size_t i = layout.width - layout.dim; i < layout.width; ++i)
    layout.columns.weights.push_back(i);
  layout.columns.description = keyed ? "keys from column 0" : "no key column";
  return OkStatus();
}

// As UseCounts, for any other file. `header` is null if there is none.
Status UseColumns(const std::string* header, std::span<const std::string> rows,
                  const FileOptions& options, TextLayout& layout) {
  RETURN_IF_ERROR(layout.width > 2 * kMaxDim ? CheckWidth(layout.width - 1) : OkStatus());
  Splitter splitter(layout.dialect);
  std::vector<ColumnSample> columns(layout.width);
  for (size_t i = 0; const auto name : header ? FieldsOf(*header, splitter) : Fields())
    columns[i++].name = name;
  bool all_have_quotes = true;
  for (const std::string& row : rows) {
    const Fields fields = FieldsOf(row, splitter);
    if (fields.size() != layout.width) continue;
    all_have_quotes = all_have_quotes && row.find('"') != std::string::npos;
    for (size_t i = 0; i < layout.width; ++i) columns[i].values.emplace_back(fields[i]);
  }
  layout.dialect.quotes_sparingly = layout.dialect.delimiter == '\t' && !all_have_quotes;
  ASSIGN_OR_RETURN(layout.columns, ChooseColumns(columns, header != nullptr, options));
  if (layout.rows && layout.columns.one_vector) return CheckWidth(layout.dim);
  layout.dim = layout.columns.weights.size();
  if (layout.dim == 0)
    return InvalidArgument("{} is not a key followed by numbers",
                           Excerpt(header != nullptr ? *header : rows[0]));
  if (layout.columns.one_vector) {
    std::vector<std::string_view> values;
    SplitVector(columns[layout.columns.weights[0]].values[0], values);
    layout.dim = values.size();
  }
  return CheckWidth(layout.dim);
}

}  // namespace

StatusOr<TextLayout> FindLayout(LineReader& lines, const FileOptions& options) {
  ASSIGN_OR_RETURN(const std::vector<std::string> sample, Sample(lines));
  const Reading reading = BestReading(sample, options);
  const size_t filled =
      std::ranges::find_if(reading.lines, [](const Line& line) { return line.width != 0; }) -
      reading.lines.begin();
  if (filled == sample.size())
    return InvalidArgument("{} is empty, or starts with {} blank lines", lines.path(),
                           kSampleLines);
  const StatusOr<Header> header = FindHeader(reading, options);
  if (!header.ok()) return InvalidArgument("{}, {}", lines.path(), MessageOf(header.status()));

  TextLayout layout{.dialect = {.delimiter = reading.delimiter, .of_tokens = true},
                    .lines_above = header->line};
  const size_t first = header->line != 0 ? header->line - 1 : filled;
  const bool named = header->line != 0 && !header->of_counts;
  layout.width = named || reading.rows == 0 ? reading.lines[first].width : reading.width;
  if (header->of_counts) std::tie(layout.rows, layout.dim) = *reading.lines[first].counts;
  Status status;
  if (options.kind == FileKind::kWord2Vec && !layout.rows) {
    status = InvalidArgument(
        "it is not a count of rows and a width; if the file has none, use --format glove");
  } else if (header->of_counts && !reading.of_vectors) {
    status = UseCounts(reading, options, layout);
  } else {
    status = UseColumns(named ? &sample[first] : nullptr,
                        std::span(sample).subspan(std::max(header->line, filled)), options, layout);
  }
  RETURN_IF_ERROR(WithContext(status, fmt::format("{}, line {}", lines.path(), first + 1)));
  return layout;
}

bool EndsName(std::string_view word, bool counted, bool confirmed) {
  const std::optional<float> number = ParseFloat(word);
  // "Route 66" and "USB 3.1" are names, and "cat 0.25" is more likely a damaged row.
  return !number || (counted && (ParseCount(word) || (confirmed && *number >= 1)));
}

}  // namespace sparsekv
