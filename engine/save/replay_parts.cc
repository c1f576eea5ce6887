#include "engine/save/replay_parts.h"

#include "base/hash.h"
#include "base/logging.h"

namespace sparsekv {

ReplayParts::ReplayParts(Files files, const Path& root, Listener listener)
    : files_(std::move(files)),
      directory_(root / fmt::format("{}{}", kLoadPrefix, RandomId())),
      listener_(std::move(listener)) {}

ReplayParts::~ReplayParts() {
  if (released_) return;
  LogIfError(files_.RemoveTree(directory_), "cannot remove a change's files");
  if (!added_.empty()) listener_.removed(name());
}

Status ReplayParts::Add(const std::string& name, Bytes contents) {
  if (added_.empty()) RETURN_IF_ERROR(files_.CreatePrivateDirectory(directory_));
  ASSIGN_OR_RETURN(const auto file, files_.Create(added_.emplace_back(directory_ / name)));
  RETURN_IF_ERROR(file->Append(contents));
  RETURN_IF_ERROR(listener_.added(this->name(), name));
  // This also starts writing the file to disk, so Finish has little to wait for.
  DropFromPageCache(added_.back());
  return OkStatus();
}

Status ReplayParts::Finish() {
  for (const Path& file : added_) RETURN_IF_ERROR(files_.Sync(file));
  return added_.empty() ? OkStatus() : files_.SyncDirectory(directory_);
}

}  // namespace sparsekv
