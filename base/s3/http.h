// Sends HTTP requests to AWS's services through libcurl, and retries those that fail for a moment.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "base/bytes.h"
#include "base/mutex.h"
#include "base/status.h"

namespace sparsekv {

// Never put these into a message.
struct AwsCredentials {
  std::string key_id;
  std::string secret;
  std::string session_token;

  bool operator==(const AwsCredentials&) const = default;
};

struct HttpRequest {
  std::string method;
  // Some versions of libcurl sign it as it is. So escape it as AWS does, and sort the query.
  std::string url;
  std::vector<std::string> headers = {};
  Bytes body = {};
  // If not empty, a successful response's body goes here, and must fill it exactly.
  MutableBytes into = {};
  const AwsCredentials* signer = nullptr;  // If set, the request is signed for S3 in `region`.
  std::string region = {};
};

struct HttpResponse {
  int status = 0;
  std::string body;
  int64_t content_length = -1;
  std::string bucket_region;  // S3 names it when it was asked in another region.

  bool ok() const { return status / 100 == 2; }
  // Returns AWS's code and message, but not the rest of the body, which may repeat credentials.
  std::string DescribeError() const;
};

// Escapes all but the characters that RFC 3986 calls unreserved.
std::string EscapeForUrl(std::string_view text);

// Thread-safe. It keeps its connections open between requests.
class HttpClient {
 public:
  struct Options {
    int attempts = 10;
    // An attempt fails if it cannot connect, or moves no byte, for this long.
    std::chrono::seconds timeout{30};
    std::string ca_file;  // Empty for the system's authorities.
  };

  explicit HttpClient(Options options);

  // Returns the first response that a retry would not change, whatever its status. It can be
  // interrupted.
  StatusOr<HttpResponse> Send(const HttpRequest& request);
  // Ends the requests of all threads, now and from now on.
  void Cancel() { cancelled_ = true; }

 private:
  using Handle = std::unique_ptr<void, void (*)(void*)>;

  Handle TakeHandle();

  const Options options_;
  std::atomic<bool> cancelled_ = false;
  // A request has used up its attempts. Until one succeeds, the others get no retries, so that the
  // clean-up after a failure does not take many times as long.
  std::atomic<bool> is_down_ = false;
  Mutex mutex_;
  std::vector<Handle> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
