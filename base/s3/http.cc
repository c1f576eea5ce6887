#include "base/s3/http.h"

#include <absl/cleanup/cleanup.h>
#include <curl/curl.h>
#include <fmt/ranges.h>
#include <openssl/sha.h>
#include <pugixml.hpp>

#include <algorithm>
#include <thread>

#include "base/hash.h"
#include "base/interrupt.h"

namespace sparsekv {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kFirstPause{100};
constexpr milliseconds kLongestPause{10'000};
constexpr size_t kMaxBodyBytes = 16 * kMiB;
constexpr long kBufferBytes = 512 * kKiB;

// Takes in one attempt's response.
struct Receiver {
  CURL* curl;
  MutableBytes room;  // What is left of HttpRequest::into.
  bool fills_room = !room.empty();
  HttpResponse response = {};

  void ReadStatus() {
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    response.status = static_cast<int>(status);
  }

  // Returning 0 ends the attempt.
  static size_t Take(char* data, size_t /*one*/, size_t size, void* receiver) {
    Receiver& self = *static_cast<Receiver*>(receiver);
    self.ReadStatus();
    if (self.fills_room && self.response.ok()) {
      if (size > self.room.size()) return 0;
      std::memcpy(self.room.data(), data, size);
      self.room = self.room.subspan(size);
    } else {
      if (self.response.body.size() + size > kMaxBodyBytes) return 0;
      self.response.body.append(data, size);
    }
    return size;
  }
};

Status CheckCancelled(const std::atomic<bool>& cancelled) {
  return cancelled ? absl::CancelledError("cancelled") : CheckInterrupt();
}

int IsInterrupted(void* cancelled, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return CheckCancelled(*static_cast<std::atomic<bool>*>(cancelled)).ok() ? 0 : 1;
}

std::vector<std::string> HeadersOf(const HttpRequest& request) {
  std::vector<std::string> headers = request.headers;
  if (request.signer == nullptr) return headers;
  // S3 refuses a body that does not have this hash, so nothing damaged on the way is stored.
  std::array<unsigned char, SHA256_DIGEST_LENGTH> hash{};
  SHA256(reinterpret_cast<const unsigned char*>(request.body.data()), request.body.size(),
         hash.data());
  headers.push_back(fmt::format("x-amz-content-sha256: {:02x}", fmt::join(hash, "")));
  if (!request.signer->session_token.empty())
    headers.push_back("x-amz-security-token: " + request.signer->session_token);
  return headers;
}

void Prepare(CURL* curl, const HttpRequest& request, const HttpClient::Options& options) {
  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, long{options.timeout.count()});
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, long{options.timeout.count()});
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_EXPECT_100_TIMEOUT_MS, 10L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(curl, CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, IsInterrupted);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Receiver::Take);
  if (!options.ca_file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, options.ca_file.c_str());
  curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request.method.c_str());
  if (request.method == "HEAD") curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
  if (request.method == "PUT" || request.method == "POST") {
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE,
                     static_cast<curl_off_t>(request.body.size()));
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS,
                     request.body.empty() ? "" : AsText(request.body).data());
  }
  if (request.signer == nullptr) return;
  curl_easy_setopt(curl, CURLOPT_AWS_SIGV4, fmt::format("aws:amz:{}:s3", request.region).c_str());
  curl_easy_setopt(curl, CURLOPT_USERNAME, request.signer->key_id.c_str());
  curl_easy_setopt(curl, CURLOPT_PASSWORD, request.signer->secret.c_str());
}

// Returns Unavailable if another attempt may do better.
StatusOr<HttpResponse> Attempt(CURL* curl, const HttpRequest& request) {
  Receiver receiver{curl, request.into};
  std::array<char, CURL_ERROR_SIZE> error{};
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &receiver);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, error.data());
  const CURLcode code = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  const char* const why = error[0] != '\0' ? error.data() : curl_easy_strerror(code);
  switch (code) {
    case CURLE_OK:
      break;
    case CURLE_ABORTED_BY_CALLBACK:
      return absl::CancelledError("interrupted");
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return IoError("{}; AWS_CA_BUNDLE names the file of trusted authorities", why);
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
      return IoError("the endpoint must be an http:// or https:// URL");
    case CURLE_WRITE_ERROR:
      return Unavailable("the response was longer than expected");
    default:
      return Unavailable("{}", why);
  }
  receiver.ReadStatus();
  HttpResponse& response = receiver.response;
  if (response.ok() && !receiver.room.empty()) return Unavailable("the response was cut short");
  curl_easy_getinfo(curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &response.content_length);
  if (curl_header* header = nullptr;
      curl_easy_header(curl, "x-amz-bucket-region", 0, CURLH_HEADER, -1, &header) == CURLHE_OK)
    response.bucket_region = header->value;
  return std::move(response);
}

bool IsWorthRetrying(const StatusOr<HttpResponse>& response) {
  if (!response.ok()) return absl::IsUnavailable(response.status());
  // 409 is S3's answer while two conditional writes of one object race.
  constexpr std::array kPassing{408, 409, 429, 500, 502, 503, 504};
  return std::ranges::count(kPassing, response->status) != 0 ||
         response->body.find("<Code>RequestTimeout</Code>") != std::string::npos;
}

// Sleeps for half of `longest` or more, so that many servers do not retry in step.
Status PauseUpTo(milliseconds longest, const std::atomic<bool>& cancelled) {
  const auto end =
      std::chrono::steady_clock::now() + longest - milliseconds(RandomId() % (longest.count() / 2));
  for (auto now = std::chrono::steady_clock::now(); now < end;
       now = std::chrono::steady_clock::now()) {
    RETURN_IF_ERROR(CheckCancelled(cancelled));
    std::this_thread::sleep_until(std::min(end, now + kInterruptInterval));
  }
  return OkStatus();
}

}  // namespace

std::string HttpResponse::DescribeError() const {
  pugi::xml_document document;
  document.load_buffer(body.data(), body.size());
  // STS wraps the element that S3 has at the top.
  const pugi::xml_node top = document.document_element();
  const pugi::xml_node error = top.child("Error").empty() ? top : top.child("Error");
  if (error.child("Code").empty()) return fmt::format("HTTP status {}", status);
  return fmt::format("{:.100} ({}): {:.500}", error.child_value("Code"), status,
                     error.child_value("Message"));
}

std::string EscapeForUrl(std::string_view text) {
  if (text.empty()) return "";
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  if (!escaped) throw std::bad_alloc();
  return escaped.get();
}

HttpClient::HttpClient(Options options) : options_(std::move(options)) {
  static std::once_flag once;
  std::call_once(once, curl_global_init, CURL_GLOBAL_DEFAULT);
}

HttpClient::Handle HttpClient::TakeHandle() {
  const MutexLock lock(mutex_);
  if (idle_.empty()) return {curl_easy_init(), curl_easy_cleanup};
  Handle handle = std::move(idle_.back());
  idle_.pop_back();
  return handle;
}

StatusOr<HttpResponse> HttpClient::Send(const HttpRequest& request) {
  Handle handle = TakeHandle();
  if (!handle) return ResourceExhausted("libcurl could not start");
  curl_slist* headers = nullptr;
  const absl::Cleanup give_back = [&] {
    curl_slist_free_all(headers);
    const MutexLock lock(mutex_);
    idle_.push_back(std::move(handle));
  };
  for (const std::string& header : HeadersOf(request))
    headers = curl_slist_append(headers, header.c_str());
  Prepare(handle.get(), request, options_);
  curl_easy_setopt(handle.get(), CURLOPT_HTTPHEADER, headers);
  curl_easy_setopt(handle.get(), CURLOPT_XFERINFODATA, &cancelled_);

  milliseconds pause = kFirstPause;
  for (int attempt = 1;; ++attempt, pause = std::min(2 * pause, kLongestPause)) {
    StatusOr<HttpResponse> response = Attempt(handle.get(), request);
    if (!IsWorthRetrying(response)) {
      is_down_ = false;
      return response;
    }
    if (attempt >= options_.attempts || is_down_) {
      is_down_ = true;
      return IoError("{}, after {} attempts",
                     response.ok() ? response->DescribeError() : MessageOf(response.status()),
                     attempt);
    }
    RETURN_IF_ERROR(PauseUpTo(pause, cancelled_));
  }
}

}  // namespace sparsekv
