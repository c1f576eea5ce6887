#include "tools/csv_reader.h"

#include <fast_float/fast_float.h>

#include <algorithm>
#include <cmath>

namespace sparsekv {
namespace {

constexpr std::string_view kDelimiters = "\t,;|";
constexpr size_t kMaxLinesAboveHeader = 50;
// Each further line splits the record again.
constexpr size_t kMaxLinesPerRecord = 1000;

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

// Appends a quoted field's content to `out`, from just after its opening quote. Returns the place
// after its closing quote, or npos.
size_t Unquote(std::string_view text, size_t at, std::string& out) {
  for (size_t quote = 0; (quote = text.find('"', at)) != std::string_view::npos; at = quote + 2) {
    out += text.substr(at, quote - at);
    if (!text.substr(quote).starts_with("\"\"")) return quote + 1;
    out += '"';
  }
  return std::string_view::npos;
}

}  // namespace

bool CsvReader::Split(std::string_view text) {
  fields_.clear();
  unquoted_.clear();
  unquoted_.reserve(text.size());
  for (size_t at = 0; at <= text.size();) {
    size_t end = std::min(text.find(delimiter_, at), text.size());
    std::string_view field = Trim(text.substr(at, end - at));
    if (field.starts_with('"')) {
      const size_t begin = unquoted_.size();
      const size_t closed = Unquote(text, field.data() - text.data() + 1, unquoted_);
      if (closed == std::string_view::npos) return false;
      end = std::min(text.find(delimiter_, closed), text.size());
      unquoted_ += text.substr(closed, end - closed);
      field = Trim(std::string_view(unquoted_).substr(begin));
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
      if (Split(line) && accept(fields_)) return true;
      if (first) widest = std::max(widest, {fields_.size(), delimiter});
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
  } while (std::ranges::all_of(fields_, &std::string_view::empty));
  return true;
}

Status CsvReader::ErrorHere(std::string_view what) const {
  return InvalidArgument("{}, line {}: {}", lines_.path(), record_line_, what);
}

std::optional<double> ParseNumber(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  const char point = text.find(',') == std::string_view::npos ? '.' : ',';
  double number = 0;
  const auto parsed = fast_float::from_chars_advanced(
      text.begin(), text.end(), number,
      fast_float::parse_options(fast_float::chars_format::general, point));
  return parsed.ec == std::errc() && parsed.ptr == text.end() && std::isfinite(number)
             ? std::optional(number)
             : std::nullopt;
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
