#include "engine/state/copy_marker.h"

#include <nlohmann/json.hpp>

#include "base/hash.h"
#include "base/json.h"

namespace sparsekv {
namespace {

constexpr FileFormat kCopyFormat{"sparsekv-copy", 1};

}  // namespace

StatusOr<std::optional<CopyMarker>> ReadCopyMarker(const Files& files, const Path& root) {
  ASSIGN_OR_RETURN(const bool exists, files.Exists(root / kCopyFile));
  if (!exists) return std::nullopt;
  CopyMarker record;
  RETURN_IF_ERROR(ReadSealed(files, root / kCopyFile, kCopyFormat, [&](const Json& json) {
    record = {FromHex(json.at("cluster")), FromHex(json.at("server")), std::nullopt,
              json.at("led_term"), json.at("intact_in")};
    if (json.contains("share")) record.share = json["share"].get<uint32_t>();
    return OkStatus();
  }));
  return record;
}

Status WriteCopyMarker(const Files& files, const Path& root, const CopyMarker& record) {
  Json json{{"cluster", Hex(record.cluster)},
            {"server", Hex(record.server)},
            {"led_term", record.led_term},
            {"intact_in", record.intact_in}};
  if (record.share) json["share"] = *record.share;
  return files.Replace(root / kCopyFile, root / kCopyDraftFile,
                       AsBytes(Seal(kCopyFormat, std::move(json))));
}

}  // namespace sparsekv
