// Names an object or a folder in S3.
#pragma once

#include "base/status.h"

namespace sparsekv {

struct S3Url {
  // Whether the path is meant as one. Python's pathlib drops the second slash, so "s3:/" will do.
  static bool Matches(std::string_view path) { return path.starts_with("s3:/"); }
  static StatusOr<S3Url> Parse(std::string_view path);

  std::string text() const;

  std::string bucket;
  std::string key;  // It has no empty, "." or ".." segments. It is empty for the bucket itself.
};

}  // namespace sparsekv
