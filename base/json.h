// Parses JSON that may be damaged, and reads and writes "sealed" JSON files, which carry a
// checksum, a format name and a version.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <absl/functional/function_ref.h>

#include "base/files.h"

namespace sparsekv {

using Json = nlohmann::json;

bool IsUtf8(std::string_view text);

// Wraps `json` in a StatusOr. StatusOr's own constructors are ambiguous for a Json, which converts
// to any type.
StatusOr<Json> OkJson(Json json);

// Refuses deep nesting, which would overflow the stack when the library copies or prints the value.
StatusOr<Json> ParseJson(std::string_view text);

// Runs `body`, and returns an error if it throws because a field is missing or mistyped, or because
// memory ran out.
Status CatchBadJson(absl::FunctionRef<Status()> body);

struct FileFormat {
  std::string_view name;
  uint32_t version;
};

// Fails if the file's `version` is newer than this release can read.
Status CheckVersion(const Path& path, FileFormat format, uint64_t version);

// Returns the text of a sealed file: `object` with "checksum", "format" and "version" added.
std::string Seal(FileFormat format, Json object);
// Checks a sealed file's checksum, format and version, and passes the object to `decode`. Every
// error names the file.
Status ReadSealed(const Files& files, const Path& path, FileFormat format,
                  absl::FunctionRef<Status(const Json&)> decode);

// Parses what Hex wrote, or throws. 64-bit ids are stored as hexadecimal strings, since many JSON
// readers round large numbers.
uint64_t FromHex(const Json& text);

}  // namespace sparsekv
