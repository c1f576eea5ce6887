#include "formats/examples/examples.h"

#include <algorithm>
#include <cmath>

#include "base/hash.h"
#include "formats/examples/multislot.h"
#include "formats/text/csv_reader.h"

namespace sparsekv {
namespace {

constexpr size_t kCriteoIntegers = 13;
constexpr size_t kCriteoFields = 40;
constexpr size_t kMaxColumns = 4096;

enum class Role : uint8_t { kIgnored, kLabel, kCategory, kCriteoInteger };

struct ColumnUse {
  std::string name;  // In lower case.
  Role role = Role::kCategory;
  uint64_t seed = 0;
};

// The number of columns before the label. Some copies of the Criteo data have an Id column first.
size_t CriteoOffset(Fields fields) { return fields.size() - kCriteoFields; }
bool HasCriteoWidth(Fields fields) {
  return fields.size() == kCriteoFields || fields.size() == kCriteoFields + 1;
}
bool IsCriteoRow(Fields fields) {
  return HasCriteoWidth(fields) && ParseNumber(fields[CriteoOffset(fields)]);
}
bool IsCriteoHeader(Fields fields) {
  return HasCriteoWidth(fields) && LowerCase(fields[CriteoOffset(fields) + 1]) == "i1" &&
         LowerCase(fields.back()) == "c26";
}

std::vector<ColumnUse> CriteoColumns(Fields first) {
  std::vector<ColumnUse> columns(CriteoOffset(first), {"id", Role::kIgnored});
  columns.push_back({"label", Role::kLabel});
  for (size_t i = 1; i <= kCriteoIntegers; ++i)
    columns.push_back({fmt::format("i{}", i), Role::kCriteoInteger});
  for (size_t i = 1; i < kCriteoFields - kCriteoIntegers; ++i)
    columns.push_back({fmt::format("c{}", i), Role::kCategory});
  return columns;
}

std::string ListFields(Fields fields) {
  constexpr size_t kShown = 12;
  std::string list;
  for (const std::string_view field : fields.first(std::min(fields.size(), kShown)))
    list += (list.empty() ? "" : ", ") + Excerpt(field);
  return fields.size() > kShown ? list + ", ..." : list;
}

// Reads the examples of one CSV or Criteo file.
class ExampleReader {
 public:
  ExampleReader(const DataOptions& options, LineReader lines)
      : options_(options), csv_(std::move(lines)) {}

  Status ReadHeader() {
    const std::string label = LowerCase(options_.label);
    bool criteo = false;
    const auto accept = [&](Fields fields) {
      const bool names_label =
          fields.size() > 1 && std::ranges::any_of(fields, [&](std::string_view name) {
            return LowerCase(name) == label;
          });
      if (options_.format == DataFormat::kCriteo) return criteo = HasCriteoWidth(fields);
      criteo = options_.format == DataFormat::kDetect && label == "label" &&
               (IsCriteoHeader(fields) || (!names_label && IsCriteoRow(fields)));
      return criteo || names_label;
    };
    ASSIGN_OR_RETURN(const bool found, csv_.Seek(accept));
    if (!found) return NoHeader();
    if (csv_.fields().size() > kMaxColumns)
      return csv_.ErrorHere(fmt::format("there may be {} columns at most", kMaxColumns));
    if (criteo) {
      columns_ = CriteoColumns(csv_.fields());
      holds_example_ = IsCriteoRow(csv_.fields());
    } else {
      for (const std::string_view field : csv_.fields()) {
        const std::string name = LowerCase(field);
        if (!name.empty() && std::ranges::count(columns_, name, &ColumnUse::name) != 0) {
          return csv_.ErrorHere(fmt::format("two columns are named {}", Excerpt(field)));
        }
        columns_.push_back({name, name == label  ? Role::kLabel
                                  : name.empty() ? Role::kIgnored
                                                 : Role::kCategory});
      }
    }
    // Seed each feature's hash with its column's name and not its position, so that files may order
    // their columns differently.
    for (ColumnUse& column : columns_) column.seed = HashBytes(AsBytes(column.name));
    while (columns_.back().name.empty()) columns_.pop_back();
    ASSIGN_OR_RETURN(id_column_, FindNamed(options_.id_column));
    ASSIGN_OR_RETURN(watched_column_, FindNamed(options_.watched_column));
    return IgnoreColumns();
  }

  StatusOr<bool> Next(Example& example) {
    if (!std::exchange(holds_example_, false)) {
      ASSIGN_OR_RETURN(const bool more, csv_.Next());
      if (!more) return false;
    }
    const Fields fields = csv_.fields();
    if (fields.size() < columns_.size() ||
        !std::ranges::all_of(fields.subspan(columns_.size()), &std::string_view::empty)) {
      return csv_.ErrorHere(
          fmt::format("it has {} fields, and {} are expected", fields.size(), columns_.size()));
    }
    example.features.clear();
    for (size_t i = 0; i < columns_.size(); ++i) {
      const size_t before = example.features.size();
      RETURN_IF_ERROR(TakeField(columns_[i], fields[i], example));
      if (i == id_column_) example.id = fields[i];
      if (i == watched_column_) example.watched = {before, example.features.size()};
    }
    return true;
  }

  const LineReader& lines() const { return csv_.lines(); }

 private:
  Status NoHeader() const {
    const std::string& path = csv_.lines().path();
    const Fields first = csv_.fields();
    if (first.size() <= 1 && (first.empty() || first[0].empty()))
      return InvalidArgument("{} is empty", path);
    if (options_.format == DataFormat::kCriteo) {
      return InvalidArgument("{}: a Criteo line has {} fields, and the first one here has {}", path,
                             kCriteoFields, first.size());
    }
    return InvalidArgument(
        "{}: found no header with the column {} and at least one other (see --label); the first "
        "line has: {}",
        path, Excerpt(options_.label), ListFields(first));
  }

  // The index of the named column. For an empty name it is columns_.size(), which matches no
  // column.
  StatusOr<size_t> FindNamed(const std::string& name) const {
    if (name.empty()) return columns_.size();
    const size_t index =
        std::ranges::find(columns_, LowerCase(name), &ColumnUse::name) - columns_.begin();
    if (index < columns_.size()) return index;
    return csv_.ErrorHere(fmt::format("there is no column {}; the line has: {}", Excerpt(name),
                                      ListFields(csv_.fields())));
  }

  Status IgnoreColumns() {
    for (const std::string& name : options_.ignored) {
      const auto column = std::ranges::find(columns_, LowerCase(name), &ColumnUse::name);
      if (column == columns_.end()) {
        return csv_.ErrorHere(fmt::format("there is no column {} to ignore; the line has: {}",
                                          Excerpt(name), ListFields(csv_.fields())));
      }
      if (column->role == Role::kLabel) return csv_.ErrorHere("the label cannot be ignored");
      column->role = Role::kIgnored;
    }
    const auto is_feature = [](const ColumnUse& column) {
      return column.role != Role::kIgnored && column.role != Role::kLabel;
    };
    return std::ranges::any_of(columns_, is_feature)
               ? OkStatus()
               : csv_.ErrorHere("no column is left to learn from");
  }

  Status TakeField(const ColumnUse& column, std::string_view field, Example& example) const {
    if (column.role == Role::kLabel) return TakeLabel(field, example);
    if (column.role == Role::kIgnored || field.empty()) return OkStatus();
    if (column.role == Role::kCriteoInteger) {
      const std::optional<double> number = ParseNumber(field);
      if (!number)
        return csv_.ErrorHere(
            fmt::format("{} in column {} is not a number", Excerpt(field), Excerpt(column.name)));
      // A value above 2 goes into the bucket floor(ln(value)^2). Adding 3 keeps the buckets apart
      // from the values up to 2, which stand for themselves.
      const double bucket =
          *number > 2 ? 3 + std::floor(std::log(*number) * std::log(*number)) : *number + 0.0;
      example.features.push_back(HashBytes(BytesOf(bucket), column.seed));
      return OkStatus();
    }
    if (RoundedBySpreadsheet(field)) {
      return csv_.ErrorHere(
          fmt::format("{} in column {} looks like an id that a spreadsheet has rounded; export the "
                      "column as text, or --ignore it",
                      Excerpt(field), Excerpt(column.name)));
    }
    example.features.push_back(HashBytes(AsBytes(field), column.seed));
    return OkStatus();
  }

  Status TakeLabel(std::string_view field, Example& example) const {
    std::optional<double> number = ParseNumber(field);
    if (const std::string word = number ? "" : LowerCase(field); word == "true" || word == "false")
      number = word == "true" ? 1 : 0;
    if (!number) return csv_.ErrorHere(fmt::format("the label {} is not a number", Excerpt(field)));
    if (const size_t comma = field.find(',');
        comma != std::string_view::npos && field.size() - comma == 4 && csv_.delimiter() != ';') {
      return csv_.ErrorHere(
          fmt::format("the comma in the label {} may mark decimals or thousands; write it without",
                      Excerpt(field)));
    }
    if (!options_.positive_from && *number != 0 && *number != 1) {
      return csv_.ErrorHere(fmt::format(
          "the label is {}, not 0 or 1; say with --positive-from which values are positive",
          Excerpt(field)));
    }
    example.positive = *number >= options_.positive_from.value_or(1);
    return OkStatus();
  }

  const DataOptions& options_;
  CsvReader csv_;
  std::vector<ColumnUse> columns_;
  size_t id_column_ = 0;
  size_t watched_column_ = 0;
  bool holds_example_ = false;  // The current record is an example, since the file has no header.
};

}  // namespace

Status ForEachExample(const DataOptions& options,
                      absl::FunctionRef<Status(Example&, uint64_t bytes_read)> visit) {
  uint64_t earlier_bytes = 0;
  Example example;
  std::optional<Slots> slots;
  for (const std::string& path : options.files) {
    ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(path));
    ASSIGN_OR_RETURN(const auto first_lines, lines.Preview(kMultiSlotPreviewLines));
    const bool multislot = options.format == DataFormat::kDetect
                               ? !options.slots.empty() || LooksLikeMultiSlot(first_lines)
                               : options.format == DataFormat::kMultiSlot;
    const auto visit_all = [&](const LineReader& source,
                               absl::FunctionRef<StatusOr<bool>()> next) -> Status {
      for (;;) {
        ASSIGN_OR_RETURN(const bool more, next());
        if (!more) break;
        RETURN_IF_ERROR(visit(example, earlier_bytes + source.bytes_read()));
      }
      earlier_bytes += source.bytes_read();
      return OkStatus();
    };
    if (multislot) {
      if (!slots) {
        ASSIGN_OR_RETURN(slots, Slots::Find(options, first_lines, path));
      }
      RETURN_IF_ERROR(
          visit_all(lines, [&, &known = *slots] { return known.Next(lines, example); }));
    } else {
      ExampleReader reader(options, std::move(lines));
      RETURN_IF_ERROR(reader.ReadHeader());
      RETURN_IF_ERROR(visit_all(reader.lines(), [&] { return reader.Next(example); }));
    }
  }
  return OkStatus();
}

}  // namespace sparsekv
