// The records of a delimited text file.
#pragma once

#include <absl/functional/function_ref.h>

#include <optional>
#include <span>
#include <vector>

#include "formats/text/fields.h"
#include "formats/text/line_reader.h"

namespace sparsekv {

// Fields may be quoted as in RFC 4180, and lose the spaces around them. With a space as the
// delimiter, a record is a line's words, and quotes mean nothing.
class Splitter {
 public:
  // Tokens keep their no-break spaces, and all that is within quotes.
  explicit Splitter(bool of_tokens = false) : of_tokens_(of_tokens) {}

  // False if the text ends inside quotes.
  bool Split(std::string_view text, char delimiter);
  // Valid while the text is, until the next call.
  Fields fields() const { return fields_; }

 private:
  std::string_view Strip(std::string_view field) const;

  bool of_tokens_;
  std::string unquoted_;  // Quoted fields point into this.
  std::vector<std::string_view> fields_;
};

// Records with nothing but empty fields are skipped.
class CsvReader {
 public:
  explicit CsvReader(LineReader lines, char delimiter = ',', bool of_tokens = false)
      : lines_(std::move(lines)), delimiter_(delimiter), splitter_(of_tokens) {}

  // Skips to the first record that `accept` likes, under any of the usual delimiters, and keeps
  // that delimiter. Gives up after a few lines, which leaves the first in fields().
  StatusOr<bool> Seek(absl::FunctionRef<bool(Fields)> accept);
  // False at the end.
  StatusOr<bool> Next();

  // Valid until the next call.
  Fields fields() const { return splitter_.fields(); }
  uint64_t line_number() const { return record_line_; }
  char delimiter() const { return delimiter_; }
  // An error at this record's file and line.
  Status ErrorHere(std::string_view what) const;
  const LineReader& lines() const { return lines_; }

 private:
  bool Split(std::string_view text) { return splitter_.Split(text, delimiter_); }

  LineReader lines_;
  char delimiter_;
  Splitter splitter_;
  uint64_t record_line_ = 0;
  std::string joined_;  // A record of several lines.
};

}  // namespace sparsekv
