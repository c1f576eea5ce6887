// Reads the records of a delimited text file, such as CSV or TSV.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "formats/text/fields.h"
#include "formats/text/line_reader.h"

namespace sparsekv {

// As a delimiter, it stands for MovieLens's "::".
inline constexpr char kDoubleColon = ':';

// How a file writes its fields.
struct Dialect {
  // With a space, the fields are the line's words. With that or kDoubleColon, quotes mean nothing.
  char delimiter = ',';
  // The fields may be a vocabulary's tokens, so less is trimmed: no-break spaces stay, and so do
  // spaces inside quotes. The commas of a vector in brackets do not end a field.
  bool of_tokens = false;
  // The file quotes a field only if it must, so quotes around plain text belong to that text.
  bool quotes_sparingly = false;

  // Such files are often written by joining fields, with no regard for the quotes in them.
  bool may_have_stray_quotes() const { return of_tokens || delimiter == '\t'; }
  // Such as "TSV".
  std::string_view name() const;
};

// Splits a record into fields, and trims the spaces around each. Fields may be quoted as in RFC
// 4180.
class Splitter {
 public:
  explicit Splitter(Dialect dialect) : dialect_(dialect) {}

  // False if the text ends inside quotes.
  bool Split(std::string_view text);
  // Splits as if quotes were letters.
  void SplitLiterally(std::string_view text);
  // Valid until the next split, and only while the text that was split is.
  Fields fields() const { return fields_; }
  const Dialect& dialect() const { return dialect_; }

 private:
  std::string_view Strip(std::string_view field) const;

  Dialect dialect_;
  std::string unquoted_;  // Quoted fields point into this.
  std::vector<std::string_view> fields_;
};

// Drops the empty fields at the end, which spreadsheets add.
Fields WithoutTrailingBlanks(Fields fields);

// Records with nothing but empty fields are skipped.
class CsvReader {
 public:
  static constexpr size_t kMaxLinesPerRecord = 5000;

  // `width` is the number of fields in a whole record. It tells a stray quote from a quoted field.
  CsvReader(LineReader lines, Dialect dialect, size_t width)
      : lines_(std::move(lines)), splitter_(dialect), width_(width) {}

  // Reads the next record. Returns false at the end of the file.
  StatusOr<bool> Next();

  // The current record. Valid until the next Next.
  Fields fields() const { return splitter_.fields(); }
  uint64_t line_number() const { return record_line_; }
  char delimiter() const { return splitter_.dialect().delimiter; }
  // An error at this record's file and line.
  Status ErrorHere(std::string_view what) const;
  const LineReader& lines() const { return lines_; }

 private:
  bool IsWholeWithoutQuoting(std::string_view line);
  Status FinishOpenQuote(std::string_view line);

  LineReader lines_;
  Splitter splitter_;
  size_t width_;
  uint64_t record_line_ = 0;
  std::string joined_;  // Holds a record that spans several lines.
};

}  // namespace sparsekv
