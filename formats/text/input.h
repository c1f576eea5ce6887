// Reads a user's file or standard input, and decompresses it if it is gzip.
#pragma once

#include <memory>

#include "base/files.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib names it.

namespace sparsekv {

class Input {
 public:
  // "-" is standard input.
  static StatusOr<Input> Open(const std::string& path);

  // The next `count` bytes, or fewer at the end. Valid until the next Peek or Take.
  StatusOr<std::string_view> Peek(size_t count);
  // Moves past bytes that Peek has shown.
  void Skip(size_t count) { next_ += count; }
  StatusOr<std::string_view> Take(size_t count);

  // For messages.
  const std::string& name() const { return name_; }
  // Whether it is a regular file, which can be opened again, and not a pipe or standard input.
  bool regular() const { return regular_; }
  bool plain() const;  // Whether it is not compressed.
  // Counts the bytes of the file as stored, before decompression.
  uint64_t bytes_read() const { return bytes_read_; }

 private:
  struct Closer {
    void operator()(gzFile_s* file) const;
  };

  std::string name_;
  std::unique_ptr<gzFile_s, Closer> file_;
  bool regular_ = false;
  bool at_end_ = false;
  std::string buffer_;
  size_t next_ = 0;
  uint64_t bytes_read_ = 0;  // Cached, since asking zlib takes a system call.
};

// Opens `input` for random access. A pipe or a gzip file is first copied to a file in `scratch`.
StatusOr<std::unique_ptr<InputFile>> OpenForSeeking(Input input, const Path& scratch);

}  // namespace sparsekv
