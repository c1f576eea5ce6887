#include "base/json.h"

#include <nlohmann/json.hpp>

#include <charconv>

#include "base/hash.h"

namespace sparsekv {
namespace {

constexpr int kMaxDepth = 16;
constexpr size_t kMaxSealedBytes = 256 * kMiB;

// A sealed file's first line, which holds the checksum of all the text after it.
std::string ChecksumLine(std::string_view rest) {
  return fmt::format("{{\"checksum\": \"{}\",\n", Hex(HashBytes(AsBytes(rest))));
}

}  // namespace

bool IsUtf8(std::string_view text) {
  // The two error handlers give the same output only if there are no invalid bytes.
  const Json json = text;
  return json.dump(-1, ' ', false, Json::error_handler_t::ignore) ==
         json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Status CatchBadJson(absl::FunctionRef<Status()> body) {
  try {
    return body();
  } catch (const Json::exception& error) {
    return DataLoss("{}", error.what());
  } catch (const std::invalid_argument& error) {
    return DataLoss("{}", error.what());
  } catch (const std::bad_alloc&) {
    return ResourceExhausted("the system has no memory left");
  }
}

StatusOr<Json> OkJson(Json json) {
  StatusOr<Json> result;
  result.emplace(std::move(json));
  return result;
}

StatusOr<Json> ParseJson(std::string_view text) {
  // The library's own callback parser could count the depth, but takes quadratic time.
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\')
      ++i;
    else if (text[i] == '"')
      quoted = !quoted;
    else if (!quoted && (text[i] == ']' || text[i] == '}'))
      --depth;
    else if (!quoted && (text[i] == '[' || text[i] == '{') && ++depth > kMaxDepth)
      return DataLoss("JSON is nested more than {} deep", kMaxDepth);
  }
  Json json;
  RETURN_IF_ERROR(CatchBadJson([&] {
    json = Json::parse(text);
    return OkStatus();
  }));
  return OkJson(std::move(json));
}

Status CheckVersion(const Path& path, FileFormat format, uint64_t version) {
  if (version <= format.version) return OkStatus();
  return FailedPrecondition(
      "{} has version {} of the {} format, and this release reads up to version {}; use a newer "
      "sparsekv",
      path.native(), version, format.name, format.version);
}

std::string Seal(FileFormat format, Json object) {
  object["format"] = format.name;
  object["version"] = format.version;
  const std::string rest = object.dump(1).substr(std::string_view("{\n").size()) + "\n";
  return ChecksumLine(rest) + rest;
}

Status ReadSealed(const Files& files, const Path& path, FileFormat format,
                  absl::FunctionRef<Status(const Json&)> decode) {
  ASSIGN_OR_RETURN(const std::string contents, files.ReadAll(path, kMaxSealedBytes));
  const std::string_view text = contents;
  Status too_new;
  const Status status = CatchBadJson([&]() -> Status {
    ASSIGN_OR_RETURN(const Json json, ParseJson(text));
    if (json.value("format", "") != format.name)
      return DataLoss("its format is not {}", format.name);
    // The version is checked first, since a newer version may have another kind of checksum.
    too_new = CheckVersion(path, format, json.at("version").get<uint64_t>());
    RETURN_IF_ERROR(too_new);
    const size_t line = std::min(ChecksumLine("").size(), text.size());
    if (text.substr(0, line) != ChecksumLine(text.substr(line)))
      return DataLoss("its checksum does not match");
    return decode(json);
  });
  RETURN_IF_ERROR(too_new);
  return status.ok() ? status : DataLoss("{} is damaged: {}", path.native(), MessageOf(status));
}

uint64_t FromHex(const Json& text) {
  const auto& digits = text.get_ref<const std::string&>();
  uint64_t value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
  if (Hex(value) != digits) throw std::invalid_argument(digits + " is not 16 hexadecimal digits");
  return value;
}

}  // namespace sparsekv
