#include "engine/save/save_directory.h"

#include <algorithm>

#include "base/hash.h"
#include "base/s3/s3_files.h"
#include "base/s3/url.h"
#include "engine/save/s3_manifests.h"
#include "engine/save/save_names.h"
#include "sparsekv/operations.h"

namespace sparsekv {
namespace {

// A manifest begins with its checksum, so this many bytes identify it.
constexpr size_t kFingerprintBytes = 32;

StatusOr<Path> Canonical(const Path& path) {
  std::error_code error;
  Path result = std::filesystem::absolute(path, error);
  // weakly_canonical resolves links only in the leading part of the path that exists. Removing
  // "missing/.." can make more of it exist, so it takes a second pass.
  for (int pass = 0; pass < 2 && !error; ++pass)
    result = std::filesystem::weakly_canonical(result, error);
  if (error) return IoError("{}: {}", path.native(), error.message());
  return result.has_filename() ? result : result.parent_path();
}

bool IsWithin(const Path& path, const Path& root) {
  return std::mismatch(root.begin(), root.end(), path.begin(), path.end()).first == root.end();
}

Status OutsideRoot(const Path& path, const Path& root) {
  return PermissionDenied("{} is outside the server's save root, {} (see --save-root)",
                          path.native(), root.native());
}

StatusOr<Path> Confine(const Path& path, const std::optional<Path>& root) {
  ASSIGN_OR_RETURN(Path real, Canonical(path));
  if (!root || IsWithin(real, *root)) return real;
  return OutsideRoot(path, *root);
}

// Call it if the root or the path is in S3. A client may use the server's credentials only there.
StatusOr<Path> ConfineInS3(const std::string& path, const std::optional<Path>& root) {
  const Path whole = S3Url::Matches(path) ? Path(path) : root.value_or("") / path;
  if (!S3Url::Matches(whole.native())) return OutsideRoot(path, root.value_or(""));
  ASSIGN_OR_RETURN(const S3Url url, S3Url::Parse(whole.native()));
  if (root && !IsWithin(url.text(), *root)) return OutsideRoot(url.text(), *root);
  return url.text();
}

// Whether a file that another machine may have written exists. NFS remembers "not found" for up to
// a minute, unless the parent directory is opened.
StatusOr<bool> ExistsByNow(const Files& files, const Path& path) {
  ASSIGN_OR_RETURN(const bool exists, files.Exists(path));
  if (exists || path == path.parent_path()) return exists;
  ASSIGN_OR_RETURN(const bool has_parent, ExistsByNow(files, path.parent_path()));
  // A directory that cannot be listed keeps its old answer.
  if (!has_parent || !files.List(path.parent_path()).ok()) return false;
  return files.Exists(path);
}

}  // namespace

StatusOr<Path> NormalSavePath(const std::string& path) {
  if (S3Url::Matches(path)) return ConfineInS3(path, std::nullopt);
  RETURN_IF_ERROR(CheckLocalPath(path));
  return Canonical(path);
}

StatusOr<SaveDirectory> SaveDirectory::Resolve(const Files& files, const std::optional<Path>& root,
                                               const std::string& path) {
  if (path.empty() || path.find('\0') != std::string::npos)
    return InvalidArgument("a save needs the path of a directory");
  if (!S3Url::Matches(path)) RETURN_IF_ERROR(CheckLocalPath(path));
  std::optional<Path> real_root;
  if (root) {
    ASSIGN_OR_RETURN(real_root, NormalSavePath(*root));
  }
  if (S3Url::Matches(path) || (real_root && S3Url::Matches(real_root->native()))) {
    ASSIGN_OR_RETURN(Path url, ConfineInS3(path, real_root));
    ASSIGN_OR_RETURN(S3Settings settings, S3Settings::FromEnvironment());
    const auto client = std::make_shared<S3Client>(std::move(settings));
    return SaveDirectory(FilesInS3(client), std::move(real_root), std::move(url), client);
  }
  ASSIGN_OR_RETURN(Path real, Confine(real_root ? *real_root / path : Path(path), real_root));
  return SaveDirectory(files, std::move(real_root), std::move(real), nullptr);
}

StatusOr<Path> SaveDirectory::Locate(std::string_view name) const {
  if (s3_) return path_ / name;
  return Confine(path_ / name, root_);
}

StatusOr<Manifest> SaveDirectory::Read() const {
  if (s3_) {
    ASSIGN_OR_RETURN(LatestInS3 latest, ReadLatestInS3(*this));
    if (latest.manifest) return *std::move(latest.manifest);
    return NoSaveHere();
  }
  ASSIGN_OR_RETURN(const Path manifest, Locate(kManifestFile));
  ASSIGN_OR_RETURN(const bool exists, ExistsByNow(files_, manifest));
  if (!exists) return NoSaveHere();
  ASSIGN_OR_RETURN(Manifest plain, ReadManifest(files_, manifest));
  if (plain.number == 0) return plain;
  // The save was downloaded from S3, where manifest.json is only a copy, and may be out of date.
  ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(path_));
  const std::string latest = std::ranges::max(names, {}, ManifestNumberIn);
  if (ManifestNumberIn(latest) <= plain.number) return plain;
  ASSIGN_OR_RETURN(const Path numbered, Locate(latest));
  return ReadManifest(files_, numbered);
}

Status SaveDirectory::NoSaveHere() const {
  Path nearest = path_;
  std::vector<std::string> names;
  if (s3_) {
    for (const S3Object& object : s3_->List(path_).value_or(std::vector<S3Object>()))
      names.push_back(object.name);
  } else {
    while (!files_.List(nearest).ok() && nearest != root_.value_or(nearest.root_path()))
      nearest = nearest.parent_path();
    names = files_.List(nearest).value_or(names);
  }
  constexpr size_t kShown = 20;
  std::string list;
  for (size_t i = 0; i < std::min(names.size(), kShown); ++i)
    list += (i == 0 ? "" : ", ") + names[i];
  return IoError("no save at {} (it has no {}); {} holds: {}{}", path_.native(), kManifestFile,
                 nearest.native(), names.empty() ? "nothing" : list,
                 names.size() > kShown ? ", ..." : "");
}

StatusOr<Manifest> SaveDirectory::ReadOrEmpty() const {
  if (s3_) {
    ASSIGN_OR_RETURN(LatestInS3 latest, ReadLatestInS3(*this));
    return std::move(latest.manifest).value_or(Manifest());
  }
  ASSIGN_OR_RETURN(const bool exists, files_.Exists(path_ / kManifestFile));
  return exists ? Read() : Manifest();
}

std::string SaveDirectory::Fingerprint() const {
  // Read then gives the reason.
  if (s3_) return FingerprintInS3(*this).value_or("unknown");
  const auto file = files_.Open(path_ / kManifestFile);
  if (!file.ok()) return "";
  std::string fingerprint(kFingerprintBytes, ' ');
  (*file)->Read(0, std::as_writable_bytes(std::span(fingerprint))).IgnoreError();
  return fingerprint;
}

StatusOr<std::string> SaveDirectory::ReadFile(const StoredFile& file) const {
  ASSIGN_OR_RETURN(const Path path, Locate(file.name));
  RETURN_IF_ERROR(CheckSize(files_, path, file));
  ASSIGN_OR_RETURN(std::string bytes, files_.ReadAll(path, kMaxAttachmentBytes));
  RETURN_IF_ERROR(CheckChecksum(path, file, HashBytes(AsBytes(bytes))));
  return bytes;
}

Status SaveDirectory::CheckDraftIsHere(uint64_t id) const {
  const Path marker = path_ / MarkerName(id);
  ASSIGN_OR_RETURN(const bool exists, s3_ ? files_.Exists(marker) : ExistsByNow(files_, marker));
  if (exists) return OkStatus();
  return FailedPrecondition(
      "the servers do not share the directory {}: this one cannot see what server 0 wrote there",
      path_.native());
}

}  // namespace sparsekv
