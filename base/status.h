// Error constructors and early-return macros. docs/cpp.md lists what each code means.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <fmt/format.h>

#include <string>
#include <string_view>
#include <utility>

namespace sparsekv {

using absl::OkStatus;
using absl::Status;
using absl::StatusOr;

template <absl::StatusCode kCode>
struct ErrorMaker {
  template <typename... Args>
  Status operator()(fmt::format_string<Args...> format, Args&&... args) const {
    return {kCode, fmt::format(format, std::forward<Args>(args)...)};
  }
};

// NOLINTBEGIN(readability-identifier-naming): called like functions.
inline constexpr ErrorMaker<absl::StatusCode::kInvalidArgument> InvalidArgument;
inline constexpr ErrorMaker<absl::StatusCode::kNotFound> NotFound;
inline constexpr ErrorMaker<absl::StatusCode::kFailedPrecondition> FailedPrecondition;
inline constexpr ErrorMaker<absl::StatusCode::kPermissionDenied> PermissionDenied;
inline constexpr ErrorMaker<absl::StatusCode::kResourceExhausted> ResourceExhausted;
inline constexpr ErrorMaker<absl::StatusCode::kUnavailable> Unavailable;
inline constexpr ErrorMaker<absl::StatusCode::kAborted> Aborted;
inline constexpr ErrorMaker<absl::StatusCode::kDataLoss> DataLoss;
inline constexpr ErrorMaker<absl::StatusCode::kInternal> IoError;
// NOLINTEND(readability-identifier-naming)

// Debian's Abseil has a string_view type of its own.
inline std::string_view MessageOf(const Status& status) {
  return {status.message().data(), status.message().size()};
}

// Puts "context: " before an error's message.
inline Status WithContext(const Status& status, std::string_view context) {
  if (status.ok()) return status;
  return {status.code(), fmt::format("{}: {}", context, MessageOf(status))};
}

}  // namespace sparsekv

#define RETURN_IF_ERROR(expression)                                        \
  do {                                                                     \
    if (::absl::Status failed = (expression); !failed.ok()) return failed; \
  } while (false)

#define SPARSEKV_JOIN_TOKENS(a, b) a##b
#define SPARSEKV_JOIN(a, b) SPARSEKV_JOIN_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ASSIGN_OR_RETURN(target, expression)                                                    \
  auto SPARSEKV_JOIN(result_, __LINE__) = (expression);                                         \
  if (!SPARSEKV_JOIN(result_, __LINE__).ok()) return SPARSEKV_JOIN(result_, __LINE__).status(); \
  target = *std::move(SPARSEKV_JOIN(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
