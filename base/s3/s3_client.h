// The few calls of S3 that saves need.
#pragma once

#include "base/s3/settings.h"

namespace sparsekv {

// How many requests one save, load or clean-up has under way at once. A single connection to S3
// carries about 100 MB/s.
inline constexpr size_t kS3Transfers = 8;

struct S3Object {
  std::string name;  // Within its folder.
  uint64_t bytes = 0;
  int64_t modified = 0;  // In seconds, by S3's clock.
  std::string etag;      // It changes with the contents.
};

// Thread-safe. Each `url` is of the form s3://bucket/key, and every error names it. After an error,
// a write may still have happened, or may yet happen.
class S3Client {
 public:
  explicit S3Client(S3Settings settings) : settings_(std::move(settings)), http_(settings_.http) {}

  Status Put(const std::string& url, Bytes contents);
  // Returns false if the object exists. An earlier attempt of this very call may have made it.
  StatusOr<bool> PutIfAbsent(const std::string& url, Bytes contents);
  // Returns nothing if there is no such object.
  StatusOr<std::optional<uint64_t>> SizeOf(const std::string& url);
  // Fills `out`, which must not be empty, or fails.
  Status Read(const std::string& url, uint64_t offset, MutableBytes out);
  // A missing object is no error.
  Status Delete(const std::string& url);
  // Returns the objects directly in the folder whose names begin with `prefix`, sorted by name. S3
  // gives them a thousand at a time, so the list does not show one instant.
  StatusOr<std::vector<S3Object>> List(const std::string& folder, std::string_view prefix = "");
  void Cancel() { http_.Cancel(); }

 private:
  // Fills in the request's URL, which has only the query so far, and signs it. A status that is not
  // a success is an error, unless it is `expected`.
  StatusOr<HttpResponse> Send(const std::string& url, HttpRequest request, int expected = 0);
  StatusOr<HttpResponse> SendSigned(HttpRequest request);
  // Fetches them anew if they are old, or are the ones that S3 has `refused`.
  StatusOr<AwsCredentials> Credentials(const AwsCredentials* refused);

  const S3Settings settings_;
  HttpClient http_;
  Mutex mutex_;  // Held while credentials are fetched, so that one thread does that for all.
  AwsCredentials credentials_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::chrono::steady_clock::time_point> fetched_at_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
