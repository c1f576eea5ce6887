#include "engine/kept_parts.h"

#include "base/hash.h"

namespace sparsekv {
namespace {

// A link would suffer with a save that someone overwrites in place, so what is cheap is copied.
constexpr uint64_t kMinLinkedBytes = 4 * kMiB;

}  // namespace

KeptParts::KeptParts(Files files, const Path& root)
    : files_(std::move(files)), directory_(root / fmt::format("{}{}", kLoadPrefix, RandomId())) {}

KeptParts::~KeptParts() {
  if (!released_) files_.RemoveTree(directory_).IgnoreError();
}

Status KeptParts::Add(const Path& source, const StoredFile& file) {
  if (!std::exchange(created_, true)) RETURN_IF_ERROR(files_.CreateDirectories(directory_));
  const Path kept = directory_ / file.name;
  // Copying onto a link would empty the save's own file.
  ASSIGN_OR_RETURN(const bool repeated, files_.Exists(kept));
  if (repeated) return OkStatus();
  if (file.bytes >= kMinLinkedBytes && files_.Link(source, kept).ok()) {
    // Whoever put the save there may not have synced it. This fails on a read-only file.
    if (files_.Sync(kept).ok()) return OkStatus();
    RETURN_IF_ERROR(files_.Remove(kept));
  }
  return files_.Copy(source, kept);
}

Status KeptParts::Finish() { return created_ ? files_.SyncDirectory(directory_) : OkStatus(); }

}  // namespace sparsekv
