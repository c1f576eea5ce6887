#include "engine/state/prepared_change.h"

#include <nlohmann/json.hpp>

#include "engine/log/log_format.h"
#include "engine/state/staged_change.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxFileBytes = 2 * kMaxRequestBytes;

// It follows the body, which so stays aligned in the file's buffer.
struct Trailer {
  uint64_t version = kLogFormat.version;
  uint64_t checksum = 0;
};

}  // namespace

StatusOr<LogRecord> PreparedChange::Decode() const {
  return DecodeRecord(AsBytes(body), kLogFormat.version);
}

Status WritePreparedChange(const LogRecord& record, ReplayParts& folder) {
  const EncodedRecord encoded(record.origin, record.catalog_change, record.ops);
  std::string contents = encoded.Join();
  contents += AsText(BytesOf(Trailer{.checksum = encoded.checksum()}));
  return folder.Add(std::string(kPreparedFile), AsBytes(contents));
}

StatusOr<std::vector<PreparedChange>> ReadPreparedChanges(const Files& files, const Path& root) {
  std::vector<PreparedChange> changes;
  ASSIGN_OR_RETURN(const auto names, files.List(root));
  for (const std::string& folder : names) {
    const Path path = root / folder / kPreparedFile;
    if (!folder.starts_with(kLoadPrefix) || !files.Exists(path).value_or(false)) continue;
    ASSIGN_OR_RETURN(std::string body, files.ReadAll(path, kMaxFileBytes));
    if (body.size() < sizeof(Trailer)) continue;
    const size_t body_bytes = body.size() - sizeof(Trailer);
    const auto trailer = LoadUnaligned<Trailer>(AsBytes(body).data() + body_bytes);
    body.resize(body_bytes);
    if (trailer.checksum != HashBytes(AsBytes(body))) continue;
    RETURN_IF_ERROR(CheckVersion(path, kLogFormat, trailer.version));
    PreparedChange& change = changes.emplace_back(PreparedChange{0, folder, std::move(body)});
    const Status decoded = CatchBadJson([&]() -> Status {
      ASSIGN_OR_RETURN(const LogRecord record, change.Decode());
      ASSIGN_OR_RETURN(const Json json, ParseJson(record.catalog_change));
      change.id = IdOfChange(json);
      return OkStatus();
    });
    RETURN_IF_ERROR(WithContext(decoded, path.native()));
  }
  return changes;
}

}  // namespace sparsekv
