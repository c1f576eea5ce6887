// Which entries of a data directory belong to the store. See docs/formats/data-directory.md.
#pragma once

#include "engine/save/replay_parts.h"
#include "engine/state/copy_marker.h"
#include "engine/state/disk_reserve.h"
#include "engine/state/recovery_point.h"

namespace sparsekv {

inline constexpr std::string_view kLockFile = "LOCK";
inline constexpr std::string_view kLiveDirectory = "live";

inline bool IsNumbered(std::string_view name, std::string_view prefix) {
  return name.starts_with(prefix) && name.size() > prefix.size() &&
         name.find_first_not_of("0123456789", prefix.size()) == std::string_view::npos;
}

inline bool IsPoint(std::string_view name) { return IsNumbered(name, kPointPrefix); }
inline bool IsLoad(std::string_view name) { return IsNumbered(name, kLoadPrefix); }

inline bool IsStoresDirectory(std::string_view name) {
  return name == kLiveDirectory || name == kLogDirectory || IsPoint(name) || IsLoad(name);
}

inline bool IsStoresFile(std::string_view name) {
  return name == kLockFile || name == kRecoveryFile || name == kRecoveryDraftFile ||
         name == kReserveFile || name == kCopyFile || name == kCopyDraftFile;
}

}  // namespace sparsekv
