// Files that are written from front to back.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdio>
#include <memory>

#include "base/files.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib names it.

namespace sparsekv {

// Bytes that wait on disk, such as rows whose count must come before them.
class Spool {
 public:
  explicit Spool(Path scratch) : scratch_(std::move(scratch)) {}

  Status Append(Bytes bytes);
  uint64_t size() const { return size_; }
  // Hands over everything, in pieces of `piece_bytes`. Nothing may be appended afterwards.
  Status Replay(size_t piece_bytes, absl::FunctionRef<Status(Bytes)> visit);

 private:
  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  Status Failure() const;

  Path scratch_;
  std::unique_ptr<std::FILE, Closer> file_;  // It has no name, and is made on first use.
  uint64_t size_ = 0;
};

// Standard output, a pipe or a device, which is written in place.
bool IsStream(const std::string& path);

// A user's file, which appears whole or not at all. "-" is standard output, and a name that ends in
// .gz is compressed.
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
  Path draft_;  // Empty for a stream.
  gzFile_s* file_ = nullptr;
  int descriptor_ = -1;  // The file's.
  uint64_t written_ = 0;
};

}  // namespace sparsekv
