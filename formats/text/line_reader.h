// The lines of a text file, however it was saved.
#pragma once

#include <iconv.h>

#include <deque>
#include <vector>

#include "formats/text/input.h"

namespace sparsekv {

// Streams in bounded memory. A byte-order mark selects UTF-16; any other file passes through byte
// for byte. Lines end in LF, CRLF or CR.
class LineReader {
 public:
  static constexpr size_t kMaxLineBytes = 1 << 20;

  static StatusOr<LineReader> Open(const std::string& path);
  static StatusOr<LineReader> Open(Input input);

  // False at the end. The line is valid until the next call.
  StatusOr<bool> Next(std::string_view& line);
  // The next lines, up to `count` or a few megabytes. Next gives them again.
  StatusOr<std::vector<std::string>> Preview(size_t count);
  // An error at the last line.
  Status ErrorHere(std::string_view what) const {
    return InvalidArgument("{}, line {}: {}", path(), line_number_, what);
  }

  // Of the last line, from 1.
  uint64_t line_number() const { return line_number_; }
  uint64_t bytes_read() const { return input_.bytes_read(); }
  const std::string& path() const { return input_.name(); }

 private:
  struct Closer {
    void operator()(iconv_t converter) const { iconv_close(converter); }
  };

  explicit LineReader(Input input) : input_(std::move(input)) {}
  StatusOr<bool> Cut(std::string_view& line);
  Status Refill();
  Status Decode();

  Input input_;
  std::unique_ptr<void, Closer> from_utf16_;
  std::string raw_;  // Read, and not yet decoded.
  std::string text_;
  size_t next_ = 0;  // In text_.
  bool at_end_ = false;
  uint64_t line_number_ = 0;
  std::deque<std::string> previewed_;
  std::string line_;  // The last of those that Next gave.
};

}  // namespace sparsekv
