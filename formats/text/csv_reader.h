// Reads the records of a delimited text file, such as CSV or TSV.
#pragma once

#include <absl/functional/function_ref.h>

#include <optional>
#include <span>
#include <vector>

#include "formats/text/fields.h"
#include "formats/text/line_reader.h"

namespace sparsekv {

// Splits a record into fields, and trims the spaces around each. Fields may be quoted as in RFC
// 4180. If the delimiter is a space, the fields are the line's words, and quotes mean nothing.
class Splitter {
 public:
  // With `of_tokens`, fields may be a vocabulary's tokens, so less is trimmed: no-break spaces
  // stay, and so do spaces inside quotes.
  explicit Splitter(bool of_tokens = false) : of_tokens_(of_tokens) {}

  // False if the text ends inside quotes.
  bool Split(std::string_view text, char delimiter);
  // Valid until the next Split, and only while the text given to Split is.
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

  // Finds the header: skips to the first line that `accept` approves under any of the usual
  // delimiters, and keeps that delimiter. If none of the first 50 lines is approved, returns false
  // with the first line that is not blank in fields().
  StatusOr<bool> Seek(absl::FunctionRef<bool(Fields)> accept);
  // Reads the next record. Returns false at the end of the file.
  StatusOr<bool> Next();

  // The current record. Valid until the next Seek or Next.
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
  std::string joined_;  // Holds a record that spans several lines.
};

}  // namespace sparsekv
