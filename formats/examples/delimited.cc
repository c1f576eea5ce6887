#include "formats/examples/delimited.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/hash.h"
#include "formats/examples/features.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxColumns = 4096;

// A shortcut for the commonest fields: they have no bar, point, comma or plus to look into.
bool IsPlainCategory(std::string_view field) {
  return !field.empty() && std::ranges::all_of(field, [](char c) { return c >= '0' && c <= 'z'; });
}

void AddCategory(std::string_view text, uint64_t seed, Example& example) {
  const std::optional<std::string> id = InPlainDigits(text);
  example.features.push_back(
      HashBytes(AsBytes(id ? std::string_view(*id) : WithoutZeroFraction(text)), seed));
}

// Whether the field is a whole number such as 1.23E+05, which may stand for 123000 or for 123456.
bool MayBeRoundedId(std::string_view field) {
  if (field.size() < 5 || field[field.size() - 3] != '+') return false;
  const std::optional<double> number = ParseNumber(field);
  return number && *number == std::floor(*number) && !InPlainDigits(field);
}

}  // namespace

DelimitedExamples::DelimitedExamples(LineReader lines, ExampleHeader header,
                                     const DataOptions& options)
    : options_(&options),
      header_(std::move(header)),
      csv_(std::move(lines), {header_.delimiter}, header_.names.size()) {}

StatusOr<DelimitedExamples> DelimitedExamples::Open(LineReader lines,
                                                    std::span<const std::string> first_lines,
                                                    const DataOptions& options) {
  ASSIGN_OR_RETURN(ExampleHeader header, FindHeader(first_lines, lines.path(), options));
  for (std::string_view line; lines.line_number() < header.lines_above;)
    RETURN_IF_ERROR(lines.Next(line).status());
  while (!header.names.empty() && header.names.back().empty()) header.names.pop_back();
  const std::string where =
      fmt::format("{}, line {}", lines.path(), header.lines_above + (header.in_file ? 0 : 1));
  DelimitedExamples reader(std::move(lines), std::move(header), options);
  RETURN_IF_ERROR(WithContext(reader.AssignRoles(), where));
  return reader;
}

Status DelimitedExamples::AssignRoles() {
  if (header_.names.size() > kMaxColumns)
    return InvalidArgument("there may be {} columns at most", kMaxColumns);
  std::set<std::string> seen;
  for (const std::string& name : header_.names) {
    const std::string lower = LowerCase(name);
    if (!name.empty() && !seen.insert(lower).second)
      return InvalidArgument("two columns are named {}", Excerpt(name));
    const bool row_numbers = header_.criteo ? name == "id" : seen.size() <= 1 && IsIndexName(name);
    columns_.push_back({name,
                        name.empty() || row_numbers               ? Role::kIgnored
                        : header_.criteo && name.starts_with('i') ? Role::kCriteoInteger
                                                                  : Role::kCategory,
                        SeedOf(lower)});
  }
  ASSIGN_OR_RETURN(const size_t label, Find(options_->label));
  if (header_.criteo && columns_[label].name != "label")
    return InvalidArgument("Criteo's label is its column \"label\", so --label does not apply");
  columns_[label].role = Role::kLabel;
  for (const auto& [names, role] :
       {std::pair(&options_->numeric, Role::kNumber), {&options_->ignored, Role::kIgnored}}) {
    for (const std::string& name : *names) {
      ASSIGN_OR_RETURN(const size_t index, Find(name));
      if (index == label)
        return InvalidArgument("the label cannot be {}",
                               role == Role::kIgnored ? "ignored" : "a feature");
      columns_[index].role = role;
    }
  }
  for (const auto& [name, index] : {std::pair(&options_->id_column, &id_column_),
                                    {&options_->watched_column, &watched_column_}}) {
    if (name->empty()) continue;
    ASSIGN_OR_RETURN(*index, Find(*name));
  }
  const auto is_feature = [](const ColumnUse& column) {
    return column.role != Role::kIgnored && column.role != Role::kLabel;
  };
  return std::ranges::any_of(columns_, is_feature)
             ? OkStatus()
             : InvalidArgument("no column is left to learn from");
}

StatusOr<size_t> DelimitedExamples::Find(const std::string& name) const {
  const std::vector<std::string>& names = header_.names;
  size_t index = std::ranges::find(names, LowerCase(name), LowerCase) - names.begin();
  if (index == names.size()) index = ParseCount(name).value_or(index);
  if (index < names.size()) return index;
  return InvalidArgument("there is no column {}; the columns are {}", Excerpt(name),
                         ListExcerpts(names));
}

std::string DelimitedExamples::description() const {
  std::string text = fmt::format(
      "{} with {} header", header_.criteo ? "Criteo's format" : Dialect{header_.delimiter}.name(),
      header_.in_file ? "a" : "no");
  for (const auto& [role, title] : {std::pair(Role::kLabel, "label"),
                                    {Role::kCategory, "categories"},
                                    {Role::kNumber, "numbers"},
                                    {Role::kCriteoInteger, "counts"},
                                    {Role::kIgnored, "ignored"}}) {
    std::vector<std::string> names;
    for (const ColumnUse& column : columns_) {
      if (column.role == role) names.push_back(Excerpt(column.name));
    }
    if (!names.empty()) text += fmt::format("; {}: {}", title, ListSome(names));
  }
  return text;
}

StatusOr<bool> DelimitedExamples::Next(Example& example) {
  ASSIGN_OR_RETURN(const bool more, csv_.Next());
  if (!more) return false;
  const Fields fields = csv_.fields();
  if (fields.size() < columns_.size() ||
      !std::ranges::all_of(fields.subspan(columns_.size()), &std::string_view::empty)) {
    return csv_.ErrorHere(
        fmt::format("it has {} fields, and {} are expected", fields.size(), columns_.size()));
  }
  for (size_t i = 0; i < columns_.size(); ++i) {
    const size_t before = example.features.size();
    if (columns_[i].role == Role::kCategory && IsPlainCategory(fields[i])) {
      example.features.push_back(HashBytes(AsBytes(fields[i]), columns_[i].seed));
    } else {
      RETURN_IF_ERROR(TakeField(columns_[i], fields[i], example));
    }
    if (i == id_column_) example.id = fields[i];
    if (i == watched_column_) example.watched = {before, example.features.size()};
  }
  return true;
}

Status DelimitedExamples::TakeField(const ColumnUse& column, std::string_view field,
                                    Example& example) const {
  if (column.role == Role::kLabel) return TakeLabel(field, example);
  if (column.role == Role::kIgnored || field.empty()) return OkStatus();
  if (column.role != Role::kCategory) {
    const std::optional<double> number = ParseNumber(field);
    if (!number) {
      return csv_.ErrorHere(
          fmt::format("{} in column {} is not a number; leave a missing one blank", Excerpt(field),
                      Excerpt(column.name)));
    }
    if (column.role == Role::kNumber) {
      RETURN_IF_ERROR(CheckComma(field, "the number"));
      AddNumber(*number, column.seed, example);
      return OkStatus();
    }
    // A value above 2 goes into the bucket floor(ln(value)^2). Adding 3 keeps the buckets apart
    // from the values up to 2, which stand for themselves.
    const double bucket =
        *number > 2 ? 3 + std::floor(std::log(*number) * std::log(*number)) : *number + 0.0;
    example.features.push_back(HashBytes(BytesOf(bucket), column.seed));
    return OkStatus();
  }
  if (MayBeRoundedId(field)) {
    return csv_.ErrorHere(
        fmt::format("{} in column {} looks like an id that a spreadsheet has rounded; export the "
                    "column as text, or --ignore it. If it is a quantity, give it to --numeric",
                    Excerpt(field), Excerpt(column.name)));
  }
  // A cell such as "Action|Comedy" is a list of categories.
  for (size_t bar = 0; (bar = field.find('|')) != std::string_view::npos;) {
    if (const std::string_view item = Trim(field.substr(0, bar)); !item.empty())
      AddCategory(item, column.seed, example);
    field = Trim(field.substr(bar + 1));
  }
  if (!field.empty()) AddCategory(field, column.seed, example);
  return OkStatus();
}

Status DelimitedExamples::CheckComma(std::string_view number, std::string_view what) const {
  if (number.size() < 4 || number[number.size() - 4] != ',' || csv_.delimiter() == ';')
    return OkStatus();
  return csv_.ErrorHere(
      fmt::format("the comma in {} {} may mark decimals or thousands; write it without", what,
                  Excerpt(number)));
}

Status DelimitedExamples::TakeLabel(std::string_view field, Example& example) const {
  RETURN_IF_ERROR(CheckComma(field, "the label"));
  const StatusOr<bool> positive = ParseLabel(field, options_->positive_from);
  if (!positive.ok()) return csv_.ErrorHere(MessageOf(positive.status()));
  example.positive = *positive;
  return OkStatus();
}

}  // namespace sparsekv
