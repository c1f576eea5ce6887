// The records of a delimited text file.
#pragma once

#include <absl/functional/function_ref.h>

#include <optional>
#include <span>
#include <vector>

#include "tools/line_reader.h"

namespace sparsekv {

using Fields = std::span<const std::string_view>;

// Fields may be quoted as in RFC 4180, and lose the spaces around them. Records with nothing but
// empty fields are skipped.
class CsvReader {
 public:
  explicit CsvReader(LineReader lines) : lines_(std::move(lines)) {}

  // Skips to the first record that `accept` likes, under any of the usual delimiters, and keeps
  // that delimiter. Gives up after a few lines, which leaves the first in fields().
  StatusOr<bool> Seek(absl::FunctionRef<bool(Fields)> accept);
  // False at the end.
  StatusOr<bool> Next();

  // Valid until the next call.
  Fields fields() const { return fields_; }
  char delimiter() const { return delimiter_; }
  // An error at this record's file and line.
  Status ErrorHere(std::string_view what) const;
  const LineReader& lines() const { return lines_; }

 private:
  // False if the text ends inside quotes.
  bool Split(std::string_view text);

  LineReader lines_;
  char delimiter_ = ',';
  uint64_t record_line_ = 0;
  std::string joined_;    // A record of several lines.
  std::string unquoted_;  // Quoted fields point into this.
  std::vector<std::string_view> fields_;
};

// A finite number, with a decimal point or comma.
std::optional<double> ParseNumber(std::string_view text);

std::string LowerCase(std::string_view text);

// Users' text for an error message: short, and harmless to a terminal.
std::string Excerpt(std::string_view text);

}  // namespace sparsekv
