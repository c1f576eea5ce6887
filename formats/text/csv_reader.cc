#include "formats/text/csv_reader.h"

#include <algorithm>

namespace sparsekv {
namespace {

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

// Whether a program that quotes only where it must would quote this text.
bool NeedsQuotes(std::string_view text) {
  return text.find_first_of("\",;\t\n") != std::string_view::npos || text.starts_with(' ') ||
         text.ends_with(' ');
}

}  // namespace

std::string_view Dialect::name() const {
  switch (delimiter) {
    case ',':
      return "CSV";
    case '\t':
      return "TSV";
    case ';':
      return "CSV with semicolons";
    case '|':
      return "CSV with bars";
    case kDoubleColon:
      return "CSV with \"::\"";
    default:
      return "text with spaces";
  }
}

std::string_view Splitter::Strip(std::string_view field) const {
  if (!dialect_.of_tokens) return Trim(field);
  while (field.starts_with(' ') || field.starts_with('\t')) field.remove_prefix(1);
  while (field.ends_with(' ') || field.ends_with('\t')) field.remove_suffix(1);
  return field;
}

void Splitter::SplitLiterally(std::string_view text) {
  if (dialect_.delimiter == ' ') return SplitWords(text, fields_);
  const std::string_view delimiter =
      dialect_.delimiter == kDoubleColon ? "::" : std::string_view(&dialect_.delimiter, 1);
  fields_.clear();
  for (size_t at = 0; at <= text.size();) {
    const size_t end = std::min(text.find(delimiter, at), text.size());
    fields_.push_back(Strip(text.substr(at, end - at)));
    at = end + delimiter.size();
  }
}

bool Splitter::Split(std::string_view text) {
  const char delimiter = dialect_.delimiter;
  if (delimiter == ' ' || delimiter == kDoubleColon) {
    SplitLiterally(text);
    return true;
  }
  const auto end_from = [&](size_t at) { return std::min(text.find(delimiter, at), text.size()); };
  fields_.clear();
  unquoted_.clear();
  unquoted_.reserve(text.size());
  bool brackets_may_close = dialect_.of_tokens && delimiter == ',';
  for (size_t at = 0; at <= text.size();) {
    size_t end = end_from(at);
    std::string_view field = text.substr(at, end - at);
    // Most fields start and end with a digit, a letter or a minus, and need no more work.
    const auto is_plain = [](char c) { return c >= '-' && c <= 'z' && c != '['; };
    if (!field.empty() && is_plain(field.front()) && is_plain(field.back())) {
      fields_.push_back(field);
      at = end + 1;
      continue;
    }
    field = Strip(field);
    const size_t start = field.data() - text.data();
    if (field.starts_with('"')) {
      const size_t begin = unquoted_.size();
      const size_t closed = Unquote(text, start + 1, unquoted_);
      if (closed == std::string_view::npos) return false;
      const std::string_view after = text.substr(closed, end_from(closed) - closed);
      // The quotes in `"a"b` cannot be a writer's, so they are part of the text.
      if (dialect_.may_have_stray_quotes() &&
          (!Strip(after).empty() || (dialect_.quotes_sparingly &&
                                     !NeedsQuotes(std::string_view(unquoted_).substr(begin))))) {
        unquoted_.resize(begin);
      } else {
        end = closed + after.size();
        if (!dialect_.of_tokens) unquoted_ += after;
        field = std::string_view(unquoted_).substr(begin);
        if (!dialect_.of_tokens) field = Trim(field);
      }
    } else if (brackets_may_close && ClosingBracket(field) != 0) {
      const size_t closing = text.find(ClosingBracket(field), start);
      const std::string_view whole = Strip(text.substr(start, end_from(closing) - start));
      // Trying only until one fails keeps a line of many brackets from taking quadratic time.
      brackets_may_close = closing < end || IsVector(whole, /*bare=*/false);
      if (brackets_may_close) std::tie(field, end) = std::pair(whole, end_from(closing));
    }
    fields_.push_back(field);
    at = end + 1;
  }
  return true;
}

Fields WithoutTrailingBlanks(Fields fields) {
  while (!fields.empty() && Trim(fields.back()).empty()) fields = fields.first(fields.size() - 1);
  return fields;
}

// It leaves the literal fields in the splitter.
bool CsvReader::IsWholeWithoutQuoting(std::string_view line) {
  if (!splitter_.dialect().may_have_stray_quotes()) return false;
  splitter_.SplitLiterally(line);
  return fields().size() >= width_ && WithoutTrailingBlanks(fields()).size() <= width_;
}

// `line` ends inside quotes. If it and the next line are whole records as they stand, the quote is
// a stray one, as in the token `"the`. Otherwise the field goes on in the next lines.
Status CsvReader::FinishOpenQuote(std::string_view line) {
  joined_ = line;
  ASSIGN_OR_RETURN(const std::vector<std::string> ahead, lines_.Preview(3));
  const auto next =
      std::ranges::find_if(ahead, [](const std::string& text) { return !Trim(text).empty(); });
  const bool next_is_whole =
      next == ahead.end() ||
      static_cast<size_t>(std::ranges::count(*next, delimiter())) + 1 >= width_;
  if (next_is_whole && IsWholeWithoutQuoting(joined_)) return OkStatus();
  do {
    ASSIGN_OR_RETURN(const bool goes_on, lines_.Next(line));
    if (!goes_on || joined_.size() > LineReader::kMaxLineBytes ||
        lines_.line_number() > record_line_ + kMaxLinesPerRecord) {
      return ErrorHere("a quote is never closed");
    }
    joined_.append("\n").append(line);
  } while (line.find('"') == std::string_view::npos || !splitter_.Split(joined_));
  return OkStatus();
}

StatusOr<bool> CsvReader::Next() {
  do {
    std::string_view line;
    ASSIGN_OR_RETURN(const bool more, lines_.Next(line));
    if (!more) return false;
    record_line_ = lines_.line_number();
    if (!splitter_.Split(line)) {
      RETURN_IF_ERROR(FinishOpenQuote(line));
    } else if (fields().size() < width_ && !IsWholeWithoutQuoting(line)) {
      // Two stray quotes in one line would have joined fields. This line is short in any case.
      splitter_.Split(line);
    }
  } while (std::ranges::all_of(fields(), &std::string_view::empty));
  return true;
}

Status CsvReader::ErrorHere(std::string_view what) const {
  return InvalidArgument("{}, line {}: {}", lines_.path(), record_line_, what);
}

}  // namespace sparsekv
