// Writes users' files and scratch files sequentially.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdio>
#include <memory>

#include "base/files.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib names it.

namespace sparsekv {

// A scratch file that is appended to and then read back. It can hold rows, for example, until their
// count is known and the header can be written.
class Spool {
 public:
  explicit Spool(Path scratch) : scratch_(std::move(scratch)) {}

  Status Append(Bytes bytes);
  uint64_t size() const { return size_; }
  // Passes all the bytes to `visit`, `piece_bytes` at a time. Nothing may be appended afterwards.
  Status Replay(size_t piece_bytes, absl::FunctionRef<Status(Bytes)> visit);

 private:
  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  Status Failure() const;

  Path scratch_;
  std::unique_ptr<std::FILE, Closer> file_;  // Created by the first Append, and unlinked at once.
  uint64_t size_ = 0;
};

// Whether `path` is standard output, a pipe or a device. Output writes straight to those.
bool IsStream(const std::string& path);

// A user's file, which appears whole or not at all: it is written under a temporary name, and
// Finish renames it. "-" is standard output, and a name that ends in .gz is compressed.
class Output {
 public:
  static StatusOr<std::unique_ptr<Output>> Open(const std::string& path);
  Output() = default;
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  ~Output();

  Status Write(std::string_view bytes);
  Status Write(Spool& spool);
  Status Finish();

 private:
  Status Failure() const;

  std::string path_;
  Path draft_;  // The temporary name. Empty for a stream.
  gzFile_s* file_ = nullptr;
  int descriptor_ = -1;  // Owned by `file_`.
  uint64_t written_ = 0;
};

}  // namespace sparsekv
