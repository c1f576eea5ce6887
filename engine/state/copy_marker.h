// What a server of a cluster under etcd records in its data directory. See
// docs/formats/data-directory.md.
#pragma once

#include <optional>

#include "base/files.h"

namespace sparsekv {

inline constexpr std::string_view kCopyFile = "copy.json";
inline constexpr std::string_view kCopyDraftFile = "copy.tmp";
// A resize builds its store in a folder with this prefix. The store stays there, since an open
// store cannot be moved.
inline constexpr std::string_view kStorePrefix = "store-";

struct CopyMarker {
  // A value of `intact_in`, for a log that is synced.
  static constexpr std::string_view kEveryBoot = "every boot";

  uint64_t cluster = 0;  // The id of the cluster's map. 0 until the server has joined.
  uint64_t server = 0;
  // The share whose rows the directory has. Without it, the store's files count for nothing.
  std::optional<uint32_t> share;
  uint64_t led_term = 0;  // The last term in which this copy was the share's primary, or 0.
  // The id of the machine's boot, if the log had every acknowledged write of the share. A reboot
  // may cost the log its end.
  std::string intact_in;
  uint64_t layout = 0;  // See ClusterMap::layout. `share` counts within it.
  std::string folder;   // The folder that has the store, or empty for the directory itself.

  bool operator==(const CopyMarker&) const = default;
};

// Returns nothing if the directory has no such record.
StatusOr<std::optional<CopyMarker>> ReadCopyMarker(const Files& files, const Path& root);
Status WriteCopyMarker(const Files& files, const Path& root, const CopyMarker& record);

std::string StoreFolderName(uint64_t cluster, uint64_t layout);
bool IsStoreFolder(std::string_view name);
// Where a data directory has its store: in itself, or in the folder of a resize.
StatusOr<Path> FindStore(const Files& files, const Path& root);

}  // namespace sparsekv
