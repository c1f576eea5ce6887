#include "formats/examples/header.h"

#include <algorithm>
#include <map>

#include "formats/examples/features.h"

namespace sparsekv {
namespace {

// In order of preference for a tie.
constexpr std::string_view kDelimiters = "\t:;,|";
constexpr size_t kMaxLinesAboveHeader = 50;
constexpr size_t kCriteoIntegers = 13;
constexpr size_t kCriteoFields = 40;

using Names = std::vector<std::string>;

Names Split(const std::string& line, char delimiter) {
  Splitter splitter({delimiter});
  if (!splitter.Split(line)) splitter.SplitLiterally(line);
  return {splitter.fields().begin(), splitter.fields().end()};
}

size_t IndexOf(const Names& names, const std::string& name) {
  return std::ranges::find(names, LowerCase(name), LowerCase) - names.begin();
}

bool HasNumber(const Names& fields) {
  return std::ranges::any_of(fields, [](auto& field) { return ParseNumber(field).has_value(); });
}

size_t CountFilled(const Names& fields) { return fields.size() - std::ranges::count(fields, ""); }

// How many lines to skip in a file that has no header. A line with a number in it, or with as many
// fields as a record, may be a damaged example, which the reader should report.
size_t CountTitles(std::span<const std::string> lines, char delimiter, size_t width) {
  return std::ranges::find_if(lines,
                              [&](const std::string& line) {
                                const Names fields = Split(line, delimiter);
                                return HasNumber(fields) || CountFilled(fields) >= width;
                              }) -
         lines.begin();
}

// The number of columns before the label. Some copies of the Criteo data have an Id column first.
size_t CriteoOffset(const Names& fields) { return fields.size() - kCriteoFields; }
bool HasCriteoWidth(const Names& fields) {
  return fields.size() == kCriteoFields || fields.size() == kCriteoFields + 1;
}
bool IsCriteoRow(const Names& fields) {
  return HasCriteoWidth(fields) && ParseNumber(fields[CriteoOffset(fields)]);
}
bool IsCriteoHeader(const Names& fields) {
  return HasCriteoWidth(fields) && LowerCase(fields[CriteoOffset(fields) + 1]) == "i1" &&
         LowerCase(fields.back()) == "c26";
}

Names CriteoNames(const Names& first) {
  Names names(CriteoOffset(first), "id");
  names.emplace_back("label");
  for (size_t i = 1; i <= kCriteoIntegers; ++i) names.push_back(fmt::format("i{}", i));
  for (size_t i = 1; i < kCriteoFields - kCriteoIntegers; ++i)
    names.push_back(fmt::format("c{}", i));
  return names;
}

// Whether the 41st field of these lines comes from a delimiter at their ends, and not from an Id.
bool IsPaddedCriteo(std::span<const std::string> lines, char delimiter) {
  return std::ranges::all_of(lines, [&](const std::string& line) {
    const Names fields = Split(line, delimiter);
    return fields.back().empty() && (fields[0].size() <= 1 || LowerCase(fields[0]) == "label");
  });
}

// Finds the first line that names the label, or that is Criteo's.
std::optional<ExampleHeader> SeekByName(std::span<const std::string> lines,
                                        const DataOptions& options) {
  const bool detect = options.format == DataFormat::kDetect && LowerCase(options.label) == "label";
  for (size_t i = 0; i < std::min(lines.size(), kMaxLinesAboveHeader); ++i) {
    for (const char delimiter : kDelimiters) {
      Names fields = Split(lines[i], delimiter);
      if (fields.size() == kCriteoFields + 1 && IsPaddedCriteo(lines.subspan(i), delimiter))
        fields.pop_back();
      const bool names_label = fields.size() > 1 && IndexOf(fields, options.label) < fields.size();
      if (options.format == DataFormat::kCriteo
              ? HasCriteoWidth(fields)
              : detect && (IsCriteoHeader(fields) || (!names_label && IsCriteoRow(fields)))) {
        const bool in_file = !HasNumber(fields);
        return ExampleHeader{
            delimiter, in_file ? i + 1 : CountTitles(lines.first(i), delimiter, kCriteoFields),
            in_file, true, CriteoNames(fields)};
      }
      if (names_label && options.format != DataFormat::kCriteo)
        return ExampleHeader{delimiter, i + 1, true, false, fields};
    }
  }
  return std::nullopt;
}

// The first of the lines that make up the body of the file.
struct FirstRecord {
  char delimiter = ',';
  size_t index = 0;
  Names fields;
};

// The best delimiter gives the most lines the same number of fields.
FirstRecord FindFirstRecord(std::span<const std::string> lines) {
  FirstRecord best;
  size_t most = 0;
  for (const char delimiter : fmt::format("{} ", kDelimiters)) {
    std::map<size_t, std::vector<size_t>> lines_by_width;
    for (size_t i = 0; i < lines.size(); ++i) {
      const Names fields = Split(lines[i], delimiter);
      if (CountFilled(fields) > 1) lines_by_width[fields.size()].push_back(i);
    }
    for (const auto& [width, indexes] : lines_by_width) {
      if (indexes.size() <= most || (delimiter == ' ' && 2 * most > indexes.size())) continue;
      most = indexes.size();
      best = {delimiter, indexes[0], Split(lines[indexes[0]], delimiter)};
    }
  }
  return best;
}

// Whether the record is a header, in a file whose label is in column number `label`.
bool IsHeader(const Names& fields, size_t label, const DataOptions& options) {
  if (label >= fields.size()) return IndexOf(fields, options.label) < fields.size();
  if (!LabelValue(fields[label])) return !HasNumber(fields);
  // A data frame's default names are 0, 1, 2..., after a blank for any index. A short line of
  // those may be an example, unless its label is impossible.
  const size_t first = fields[0].empty() ? 1 : 0;
  for (size_t i = first; i < fields.size(); ++i) {
    if (fields[i] != std::to_string(i - first)) return false;
  }
  return fields.size() > 3 || !ParseLabel(fields[label], options.positive_from).ok();
}

}  // namespace

StatusOr<ExampleHeader> FindHeader(std::span<const std::string> first_lines,
                                   const std::string& path, const DataOptions& options) {
  const auto filled =
      std::ranges::find_if(first_lines, [](auto& line) { return !Trim(line).empty(); });
  if (filled == first_lines.end()) return InvalidArgument("{} is empty", path);
  const std::optional<uint64_t> number = ParseCount(options.label);
  const bool by_name =
      options.format == DataFormat::kCriteo || (!number && options.columns.empty());
  if (by_name) {
    if (std::optional<ExampleHeader> header = SeekByName(first_lines, options)) return *header;
  }
  FirstRecord first = FindFirstRecord(first_lines);
  if (first.fields.empty()) first.fields = {*filled};
  if (options.format == DataFormat::kCriteo) {
    return InvalidArgument("{}: a Criteo line has {} fields, and the first one here has {}", path,
                           kCriteoFields, first.fields.size());
  }
  if (by_name && first.delimiter == ' ' &&
      IndexOf(first.fields, options.label) < first.fields.size())
    return ExampleHeader{' ', first.index + 1, true, false, first.fields};
  if (by_name || first.fields.size() == 1) {
    return InvalidArgument(
        "{}: found no header with the column {} and at least one other; the first record has: {}. "
        "Give --label the column's name, or its number from 0. To name the columns of a file that "
        "has no header, use --columns",
        path, Excerpt(options.label), ListExcerpts(first.fields));
  }

  ExampleHeader header{.delimiter = first.delimiter, .names = options.columns};
  size_t label = IndexOf(options.columns, options.label);
  if (label == options.columns.size() && !number) {
    return InvalidArgument("--columns has no {}; say with --label which column is the label",
                           Excerpt(options.label));
  }
  if (label == options.columns.size()) label = *number;
  header.in_file = IsHeader(first.fields, label, options);
  header.lines_above = header.in_file ? first.index + 1
                                      : CountTitles(first_lines.first(first.index), first.delimiter,
                                                    first.fields.size());
  if (!header.names.empty()) {
    while (first.fields.size() > header.names.size() && first.fields.back().empty())
      first.fields.pop_back();
    if (header.names.size() == first.fields.size()) return header;
    return InvalidArgument("{}, line {}: it has {} fields, and --columns names {}", path,
                           first.index + 1, first.fields.size(), header.names.size());
  }
  for (size_t i = 0; i < first.fields.size(); ++i)
    header.names.push_back(header.in_file ? first.fields[i] : std::to_string(i));
  return header;
}

}  // namespace sparsekv
