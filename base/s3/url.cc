#include "base/s3/url.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <filesystem>

#include "base/json.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxKeyBytes = 1024;

}  // namespace

StatusOr<S3Url> S3Url::Parse(std::string_view path) {
  S3Url url;
  for (const std::filesystem::path& segment :
       std::filesystem::path(path.substr(std::string_view("s3:").size())).relative_path()) {
    if (segment.empty() || segment == ".") continue;
    if (segment == "..") return InvalidArgument("an s3:// URL cannot have \"..\" in it");
    std::string& field = url.bucket.empty() ? url.bucket : url.key;
    field += (field.empty() ? "" : "/") + segment.native();
  }
  const auto in_name = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
  };
  // The message leaves the URL out, since it may be of the form s3://key:secret@bucket.
  if (url.bucket.empty() || !std::ranges::all_of(url.bucket, in_name)) {
    return InvalidArgument(
        "write s3://BUCKET/PATH, where the bucket's name has only letters, digits and \"-._\"; "
        "the endpoint and credentials come from AWS's variables and files");
  }
  if (url.key.size() > kMaxKeyBytes || !IsUtf8(url.key) ||
      std::ranges::any_of(url.key, absl::ascii_iscntrl)) {
    return InvalidArgument(
        "a path in S3 must be UTF-8 without control characters, and of {} bytes at most",
        kMaxKeyBytes);
  }
  return url;
}

std::string S3Url::text() const { return "s3://" + bucket + (key.empty() ? "" : "/" + key); }

}  // namespace sparsekv
