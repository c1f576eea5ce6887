// Reads the lines of a text file in UTF-8 or UTF-16, with any line ending.
#pragma once

#include <iconv.h>

#include <deque>
#include <vector>

#include "formats/text/input.h"

namespace sparsekv {

// Streams in bounded memory. A file with a UTF-16 byte-order mark is converted to UTF-8; any other
// file's bytes are unchanged. Lines end in LF, CRLF or CR.
class LineReader {
 public:
  static constexpr size_t kMaxLineBytes = 1 << 20;

  static StatusOr<LineReader> Open(const std::string& path);
  static StatusOr<LineReader> Open(Input input);

  // Returns false at the end of the file. `line` is valid until the next call.
  StatusOr<bool> Next(std::string_view& line);
  // Returns the next `count` lines, or fewer if they pass a few megabytes. They are not consumed:
  // Next returns them again.
  StatusOr<std::vector<std::string>> Preview(size_t count);
  // An error that names the file, and the line that Next last returned.
  Status ErrorHere(std::string_view what) const {
    return InvalidArgument("{}, line {}: {}", path(), line_number_, what);
  }

  // The number of the line that Next last returned, counting from 1.
  uint64_t line_number() const { return line_number_; }
  uint64_t bytes_read() const { return input_.bytes_read(); }
  const std::string& path() const { return input_.name(); }

 private:
  struct Closer {
    void operator()(iconv_t converter) const { iconv_close(converter); }
  };

  explicit LineReader(Input input) : input_(std::move(input)) {}
  StatusOr<bool> ReadLine(std::string_view& line);
  Status Refill();
  Status Decode();

  Input input_;
  std::unique_ptr<void, Closer> from_utf16_;
  std::string raw_;  // Read, and not yet decoded.
  std::string text_;
  size_t next_ = 0;  // Where the next line starts in `text_`.
  bool at_end_ = false;
  uint64_t line_number_ = 0;
  std::deque<std::string> previewed_;
  std::string line_;  // Owns the previewed line that Next last returned.
};

}  // namespace sparsekv
