#include "engine/state/copy_marker.h"

#include <nlohmann/json.hpp>

#include "base/hash.h"
#include "base/json.h"
#include "engine/state/recovery_point.h"

namespace sparsekv {
namespace {

constexpr FileFormat kCopyFormat{"sparsekv-copy", 1};

}  // namespace

StatusOr<std::optional<CopyMarker>> ReadCopyMarker(const Files& files, const Path& root) {
  ASSIGN_OR_RETURN(const bool exists, files.Exists(root / kCopyFile));
  if (!exists) return std::nullopt;
  CopyMarker record;
  RETURN_IF_ERROR(ReadSealed(files, root / kCopyFile, kCopyFormat, [&](const Json& json) {
    record = {FromHex(json.at("cluster")),
              FromHex(json.at("server")),
              std::nullopt,
              json.at("led_term"),
              json.at("intact_in"),
              json.at("layout"),
              json.at("folder")};
    if (!record.folder.empty() && !IsStoreFolder(record.folder))
      return DataLoss("it names a folder that no store has");
    if (json.contains("share")) record.share = json["share"].get<uint32_t>();
    return OkStatus();
  }));
  return record;
}

Status WriteCopyMarker(const Files& files, const Path& root, const CopyMarker& record) {
  Json json{{"cluster", Hex(record.cluster)}, {"server", Hex(record.server)},
            {"led_term", record.led_term},    {"intact_in", record.intact_in},
            {"layout", record.layout},        {"folder", record.folder}};
  if (record.share) json["share"] = *record.share;
  return files.Replace(root / kCopyFile, root / kCopyDraftFile,
                       AsBytes(Seal(kCopyFormat, std::move(json))));
}

std::string StoreFolderName(uint64_t cluster, uint64_t layout) {
  return fmt::format("{}{}", kStorePrefix, Hex(cluster + layout));
}

bool IsStoreFolder(std::string_view name) {
  return name.starts_with(kStorePrefix) && name.size() == StoreFolderName(0, 0).size() &&
         name.find_first_not_of("0123456789abcdef", kStorePrefix.size()) == std::string_view::npos;
}

StatusOr<Path> FindStore(const Files& files, const Path& root) {
  ASSIGN_OR_RETURN(const std::optional<CopyMarker> marker, ReadCopyMarker(files, root));
  if (marker) return marker->folder.empty() ? root : root / marker->folder;
  // The user has deleted the marker, to take the directory out of its cluster.
  std::vector<Path> stores;
  for (const std::string& name : files.List(root).value_or(std::vector<std::string>())) {
    if (name == kRecoveryFile) stores.push_back(root);
    if (IsStoreFolder(name)) stores.push_back(root / name);
  }
  if (stores.size() <= 1) return stores.empty() ? root : stores[0];
  return FailedPrecondition(
      "{} and {} are both stores, since the server was stopped during a resize. Put {} back, or "
      "delete the one that was being built, which `sparsekv inspect` shows with the new count",
      stores[0].native(), stores[1].native(), kCopyFile);
}

}  // namespace sparsekv
