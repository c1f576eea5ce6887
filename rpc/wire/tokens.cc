#include "rpc/wire/tokens.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <fstream>

#include "base/bytes.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxTokenBytes = 1024;
constexpr size_t kMaxTokens = 16;
constexpr size_t kMaxFileBytes = 4 * kMiB;

Status CheckToken(std::string_view token) {
  const auto visible = [](char c) { return c > ' ' && c <= '~'; };
  if (token.size() <= kMaxTokenBytes && std::ranges::all_of(token, visible)) return OkStatus();
  return InvalidArgument("a token must be one word of at most {} ASCII characters", kMaxTokenBytes);
}

StatusOr<std::vector<std::string>> ReadTokenFile(const std::string& path) {
  ASSIGN_OR_RETURN(std::string text, ReadSecretFile(path));
  // Accept files in UTF-16. A token is ASCII, so UTF-16 adds only a byte-order mark and zero bytes.
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    text.erase(0, 2);
    std::erase(text, '\0');
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  std::vector<std::string> tokens;
  for (const auto line : absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipWhitespace())) {
    RETURN_IF_ERROR(
        WithContext(CheckToken(tokens.emplace_back(absl::StripAsciiWhitespace(line))), path));
  }
  if (tokens.size() > kMaxTokens) return InvalidArgument("{} has over {} tokens", path, kMaxTokens);
  return tokens;
}

// Compares in constant time, so that the timing does not reveal where the strings differ.
bool IsAmong(std::string_view token, const std::vector<std::string>& tokens) {
  return std::ranges::any_of(tokens, [&](const std::string& each) {
    return each.size() == token.size() &&
           CRYPTO_memcmp(each.data(), token.data(), each.size()) == 0;
  });
}

}  // namespace

StatusOr<std::string> ReadSecretFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxFileBytes, '\0');
  text.resize(file.read(text.data(), kMaxFileBytes).gcount());
  if (file.eof()) return text;
  if (file) return InvalidArgument("{} is larger than {} MiB", path, kMaxFileBytes / kMiB);
  return IoError("cannot read {}: {}", path, std::generic_category().message(errno));
}

StatusOr<std::shared_ptr<Tokens>> TokensFrom(const std::string& token, const std::string& file) {
  return Tokens::From({file}, [token, file]() -> StatusOr<std::vector<std::string>> {
    if (!file.empty()) {
      ASSIGN_OR_RETURN(std::vector<std::string> tokens, ReadTokenFile(file));
      if (tokens.empty()) return InvalidArgument("{} has no token", file);
      return tokens;
    }
    RETURN_IF_ERROR(CheckToken(token));
    return token.empty() ? std::vector<std::string>() : std::vector{token};
  });
}

StatusOr<std::shared_ptr<Tokens>> AnyTokensIn(const std::string& file) {
  return Tokens::From(
      {file}, [file] { return file.empty() ? std::vector<std::string>() : ReadTokenFile(file); });
}

Access TokenRules::AccessOf(std::string_view token) const {
  const auto full = for_all->Get();
  // A token that is in both files can only read, since that is the safer mistake.
  if (IsAmong(token, *for_reading->Get())) return Access::kRead;
  return full->empty() || IsAmong(token, *full) ? Access::kAll : Access::kNone;
}

}  // namespace sparsekv
