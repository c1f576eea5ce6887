// The lines of a text file, however it was saved.
#pragma once

#include <iconv.h>

#include <cstdio>
#include <memory>
#include <string>

#include "base/status.h"

namespace sparsekv {

// Streams in bounded memory. A byte-order mark selects UTF-16; any other file passes through byte
// for byte. Lines end in LF, CRLF or CR.
class LineReader {
 public:
  static constexpr size_t kMaxLineBytes = 1 << 20;

  static StatusOr<LineReader> Open(const std::string& path);

  // False at the end. The line is valid until the next call.
  StatusOr<bool> Next(std::string_view& line);

  // Of the last line, from 1.
  uint64_t line_number() const { return line_number_; }
  uint64_t bytes_read() const { return bytes_read_; }
  const std::string& path() const { return path_; }

 private:
  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
    void operator()(iconv_t converter) const { iconv_close(converter); }
  };

  Status Refill();
  Status Decode();

  std::string path_;
  std::unique_ptr<std::FILE, Closer> file_;
  std::unique_ptr<void, Closer> from_utf16_;
  std::string raw_;  // Read, and not yet decoded.
  std::string text_;
  size_t next_ = 0;  // In text_.
  bool at_end_ = false;
  uint64_t line_number_ = 0;
  uint64_t bytes_read_ = 0;
};

}  // namespace sparsekv
