// JSON that may be damaged, and files of it that carry a checksum and a version.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <absl/functional/function_ref.h>

#include "base/files.h"

namespace sparsekv {

using Json = nlohmann::json;

bool IsUtf8(std::string_view text);

// A Json converts to anything, which makes StatusOr's own constructors ambiguous.
StatusOr<Json> OkJson(Json json);

// Limits the depth, which the library's copying and printing recurse on.
StatusOr<Json> ParseJson(std::string_view text);

// Runs `body`, and turns what it throws over a missing or mistyped field, or one too large for
// memory, into an error.
Status CatchBadJson(absl::FunctionRef<Status()> body);

struct FileFormat {
  std::string_view name;
  uint32_t version;
};

// The error for a file of `version`, if it is newer than `format`.
Status CheckVersion(const Path& path, FileFormat format, uint64_t version);

// An object's text, with "checksum", "format" and "version" added.
std::string Seal(FileFormat format, Json object);
// Checks those three, and hands the object to `decode`. Every error names the file.
Status ReadSealed(const Files& files, const Path& path, FileFormat format,
                  absl::FunctionRef<Status(const Json&)> decode);

// 64-bit ids travel as hexadecimal, since many JSON readers round large numbers.
uint64_t FromHex(const Json& text);

}  // namespace sparsekv
