#include "formats/text/csv_reader.h"

#include <algorithm>

namespace sparsekv {
namespace {

constexpr std::string_view kDelimiters = "\t,;|";
constexpr size_t kMaxLinesAboveHeader = 50;
// Each added line splits the whole record again, so this bounds a quadratic cost.
constexpr size_t kMaxLinesPerRecord = 1000;

// Appends a quoted field's content to `out`. `at` is just after the opening quote. Returns the
// index after the closing quote, or npos if there is none.
size_t Unquote(std::string_view text, size_t at, std::string& out) {
  for (size_t quote = 0; (quote = text.find('"', at)) != std::string_view::npos; at = quote + 2) {
    out += text.substr(at, quote - at);
    if (!text.substr(quote).starts_with("\"\"")) return quote + 1;
    out += '"';
  }
  return std::string_view::npos;
}

}  // namespace

std::string_view Splitter::Strip(std::string_view field) const {
  if (!of_tokens_) return Trim(field);
  while (field.starts_with(' ') || field.starts_with('\t')) field.remove_prefix(1);
  while (field.ends_with(' ') || field.ends_with('\t')) field.remove_suffix(1);
  return field;
}

bool Splitter::Split(std::string_view text, char delimiter) {
  if (delimiter == ' ') {
    SplitWords(text, fields_);
    return true;
  }
  fields_.clear();
  unquoted_.clear();
  unquoted_.reserve(text.size());
  for (size_t at = 0; at <= text.size();) {
    size_t end = std::min(text.find(delimiter, at), text.size());
    std::string_view field = Strip(text.substr(at, end - at));
    if (field.starts_with('"')) {
      const size_t begin = unquoted_.size();
      const size_t closed = Unquote(text, field.data() - text.data() + 1, unquoted_);
      if (closed == std::string_view::npos) return false;
      end = std::min(text.find(delimiter, closed), text.size());
      const std::string_view after = text.substr(closed, end - closed);
      unquoted_ += of_tokens_ ? Strip(after) : after;
      field = std::string_view(unquoted_).substr(begin);
      if (!of_tokens_) field = Trim(field);
    }
    fields_.push_back(field);
    at = end + 1;
  }
  return true;
}

StatusOr<bool> CsvReader::Seek(absl::FunctionRef<bool(Fields)> accept) {
  std::pair<size_t, char> widest{0, ','};
  for (std::string_view line; lines_.line_number() < kMaxLinesAboveHeader;) {
    ASSIGN_OR_RETURN(const bool more, lines_.Next(line));
    if (!more) break;
    record_line_ = lines_.line_number();
    const bool first = joined_.empty();
    if (first) joined_ = Trim(line);
    for (const char delimiter : kDelimiters) {
      delimiter_ = delimiter;
      if (Split(line) && accept(fields())) return true;
      if (first) widest = std::max(widest, {fields().size(), delimiter});
    }
  }
  delimiter_ = widest.second;
  Split(joined_);
  return false;
}

StatusOr<bool> CsvReader::Next() {
  do {
    std::string_view line;
    ASSIGN_OR_RETURN(const bool more, lines_.Next(line));
    if (!more) return false;
    record_line_ = lines_.line_number();
    if (Split(line)) continue;
    joined_ = line;
    do {
      ASSIGN_OR_RETURN(const bool goes_on, lines_.Next(line));
      if (!goes_on || joined_.size() > LineReader::kMaxLineBytes ||
          lines_.line_number() > record_line_ + kMaxLinesPerRecord) {
        return ErrorHere("a quote is never closed");
      }
      joined_.append("\n").append(line);
    } while (!Split(joined_));
  } while (std::ranges::all_of(fields(), &std::string_view::empty));
  return true;
}

Status CsvReader::ErrorHere(std::string_view what) const {
  return InvalidArgument("{}, line {}: {}", lines_.path(), record_line_, what);
}

}  // namespace sparsekv
