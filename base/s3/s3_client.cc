#include "base/s3/s3_client.h"

#include <absl/strings/str_replace.h>
#include <absl/time/time.h>
#include <pugixml.hpp>

#include <algorithm>

#include "base/s3/url.h"

namespace sparsekv {
namespace {

// Temporary credentials last a quarter of an hour at least.
constexpr std::chrono::minutes kCredentialsKept{5};
constexpr size_t kMaxListedObjects = 16'000'000;
constexpr int kNotFound = 404;
constexpr int kPreconditionFailed = 412;
constexpr const char* kOctets = "Content-Type: application/octet-stream";

std::string HttpUrlOf(const S3Url& url, const S3Settings& settings) {
  const std::string path = absl::StrReplaceAll(EscapeForUrl(url.key), {{"%2F", "/"}});
  const std::string in_bucket = url.bucket + (path.empty() ? "" : "/" + path);
  if (!settings.endpoint.empty()) return settings.endpoint + "/" + in_bucket;
  // AWS's certificates do not cover a host name with further dots.
  if (url.bucket.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") != std::string::npos)
    return fmt::format("https://s3.{}/{}", settings.Domain(), in_bucket);
  return fmt::format("https://{}.s3.{}/{}", url.bucket, settings.Domain(), path);
}

// Adds the page's objects, and returns the token of the next page, or an empty one.
StatusOr<std::string> ReadPage(const std::string& page, const std::string& folder,
                               std::vector<S3Object>& objects) {
  const Status malformed = IoError("the list of objects is malformed");
  pugi::xml_document document;
  if (!document.load_buffer(page.data(), page.size())) return malformed;
  const pugi::xml_node result = document.child("ListBucketResult");
  for (const pugi::xml_node entry : result.children("Contents")) {
    const std::string key = entry.child_value("Key");
    absl::Time modified;
    if (!key.starts_with(folder) ||
        !absl::ParseTime(absl::RFC3339_full, entry.child_value("LastModified"), &modified, nullptr))
      return malformed;
    // Consoles make an empty object that has the folder's own name.
    if (key == folder) continue;
    objects.push_back({key.substr(folder.size()), entry.child("Size").text().as_ullong(),
                       absl::ToUnixSeconds(modified), entry.child_value("ETag")});
  }
  const bool has_more = result.child("IsTruncated").text().as_bool();
  std::string token = has_more ? result.child_value("NextContinuationToken") : "";
  if (result.empty() || (has_more && token.empty())) return malformed;
  return token;
}

}  // namespace

StatusOr<AwsCredentials> S3Client::Credentials(const AwsCredentials* refused) {
  const auto now = std::chrono::steady_clock::now();
  const MutexLock lock(mutex_);
  const bool has_none = !fetched_at_ || (refused != nullptr && *refused == credentials_);
  if (has_none || now > *fetched_at_ + kCredentialsKept) {
    StatusOr<AwsCredentials> fetched = settings_.FetchCredentials(http_);
    // The old ones will do until S3 refuses them.
    if (has_none) RETURN_IF_ERROR(fetched.status());
    if (fetched.ok()) credentials_ = *std::move(fetched);
    fetched_at_ = now;
  }
  return credentials_;
}

StatusOr<HttpResponse> S3Client::SendSigned(HttpRequest request) {
  ASSIGN_OR_RETURN(const AwsCredentials first, Credentials(nullptr));
  request.signer = &first;
  request.region = settings_.region;
  ASSIGN_OR_RETURN(HttpResponse response, http_.Send(request));
  // These are the answers to credentials that have expired or been replaced.
  if (response.status != 400 && response.status != 403) return response;
  ASSIGN_OR_RETURN(const AwsCredentials fresh, Credentials(&first));
  if (fresh == first) return response;
  request.signer = &fresh;
  return http_.Send(request);
}

StatusOr<HttpResponse> S3Client::Send(const std::string& url, HttpRequest request, int expected) {
  ASSIGN_OR_RETURN(S3Url parsed, S3Url::Parse(url));
  // A query is about the whole bucket.
  if (!request.url.empty()) parsed.key.clear();
  request.url.insert(0, HttpUrlOf(parsed, settings_));
  StatusOr<HttpResponse> response = SendSigned(std::move(request));
  RETURN_IF_ERROR(WithContext(response.status(), url));
  if (response->ok() || response->status == expected) return response;
  if (!response->bucket_region.empty() && response->bucket_region != settings_.region) {
    return IoError("{}: the bucket is in {}, and not in {}; set AWS_REGION", url,
                   response->bucket_region, settings_.region);
  }
  return IoError("{}: {}", url, response->DescribeError());
}

Status S3Client::Put(const std::string& url, Bytes contents) {
  return Send(url, {.method = "PUT", .headers = {kOctets}, .body = contents}).status();
}

StatusOr<bool> S3Client::PutIfAbsent(const std::string& url, Bytes contents) {
  const HttpRequest request{
      .method = "PUT", .headers = {kOctets, "If-None-Match: *"}, .body = contents};
  ASSIGN_OR_RETURN(const HttpResponse response, Send(url, request, kPreconditionFailed));
  return response.ok();
}

StatusOr<std::optional<uint64_t>> S3Client::SizeOf(const std::string& url) {
  ASSIGN_OR_RETURN(const HttpResponse response, Send(url, {.method = "HEAD"}, kNotFound));
  if (!response.ok()) return std::nullopt;
  return std::max<int64_t>(response.content_length, 0);
}

Status S3Client::Read(const std::string& url, uint64_t offset, MutableBytes out) {
  const std::string range = fmt::format("Range: bytes={}-{}", offset, offset + out.size() - 1);
  return Send(url, {.method = "GET", .headers = {range}, .into = out}).status();
}

Status S3Client::Delete(const std::string& url) {
  return Send(url, {.method = "DELETE"}, kNotFound).status();
}

StatusOr<std::vector<S3Object>> S3Client::List(const std::string& folder, std::string_view prefix) {
  ASSIGN_OR_RETURN(const S3Url parsed, S3Url::Parse(folder));
  const std::string start = parsed.key.empty() ? "" : parsed.key + "/";
  std::vector<S3Object> objects;
  std::string token;
  do {
    const std::string query =
        fmt::format("?{}delimiter=%2F&list-type=2&prefix={}",
                    token.empty() ? "" : "continuation-token=" + EscapeForUrl(token) + "&",
                    EscapeForUrl(start + std::string(prefix)));
    ASSIGN_OR_RETURN(const HttpResponse page, Send(folder, {.method = "GET", .url = query}));
    const StatusOr<std::string> next = ReadPage(page.body, start, objects);
    RETURN_IF_ERROR(WithContext(next.status(), folder));
    if (objects.size() > kMaxListedObjects || (!token.empty() && *next == token))
      return IoError("{}: its list does not end within {} objects", folder, kMaxListedObjects);
    token = *next;
  } while (!token.empty());
  std::ranges::sort(objects, {}, &S3Object::name);
  return objects;
}

}  // namespace sparsekv
