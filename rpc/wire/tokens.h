// The tokens that clients show and servers accept. No error includes a token.
#pragma once

#include "base/reloading.h"

namespace sparsekv {

inline constexpr const char* kTokenHeader = "authorization";
inline constexpr std::string_view kTokenPrefix = "Bearer ";

// One side's tokens. It shows the first, and accepts them all. It is empty if there is none.
using Tokens = Reloading<std::vector<std::string>>;

// Follows `file`, which has a token on each line. Without a file, it has `token`, if there is one.
StatusOr<std::shared_ptr<Tokens>> TokensFrom(const std::string& token, const std::string& file);

// As TokensFrom, but the file may be empty, which withdraws its last token.
StatusOr<std::shared_ptr<Tokens>> AnyTokensIn(const std::string& file);

enum class Access : uint8_t { kNone, kRead, kAll };

// What a server lets a token do. Thread-safe.
struct TokenRules {
  Access AccessOf(std::string_view token) const;

  std::shared_ptr<Tokens> for_all;  // If it has no token, everyone may do everything.
  std::shared_ptr<Tokens> for_reading;
};

inline Status OnlyReads() { return PermissionDenied("this token can only read"); }

// Secrets often come through pipes, whose size is not known beforehand.
StatusOr<std::string> ReadSecretFile(const std::string& path);

}  // namespace sparsekv
