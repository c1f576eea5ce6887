#include "engine/save/s3_manifests.h"

#include "base/s3/s3_client.h"
#include "engine/save/save_names.h"

namespace sparsekv {
namespace {

// A later commit may delete a manifest just before it is read.
constexpr int kMostReads = 20;

struct Candidates {
  std::optional<S3Object> latest;
  // The manifests that were written after the latest, which only a user's copying explains.
  bool plain_is_newer = false;
  std::string newer_numbered;

  // A deletion commits an empty manifest.
  bool has_save() const { return latest && (latest->bytes != 0 || latest->name == kManifestFile); }
  std::string Fingerprint() const {
    return (has_save() ? latest->name + latest->etag : "") + (plain_is_newer ? "+" : "") +
           newer_numbered;
  }
};

StatusOr<Candidates> ListCandidates(const SaveDirectory& directory) {
  ASSIGN_OR_RETURN(const auto objects, directory.s3()->List(directory.path(), "manifest"));
  Candidates found;
  // The numbered ones come first, in the order of their numbers.
  for (const S3Object& object : objects) {
    if (ManifestNumberIn(object.name) != 0 || (object.name == kManifestFile && !found.latest))
      found.latest = object;
  }
  for (const S3Object& object : found.latest ? objects : std::vector<S3Object>()) {
    const int64_t later_by = object.modified - found.latest->modified;
    found.plain_is_newer |= object.name == kManifestFile && later_by > 0;
    if (ManifestNumberIn(object.name) != 0 && later_by > 0) found.newer_numbered = object.name;
  }
  return found;
}

StatusOr<LatestInS3> ReadCandidate(const SaveDirectory& directory, const Candidates& found) {
  if (!found.latest) return LatestInS3();
  const auto read = [&](std::string_view name) {
    return ReadManifest(directory.files(), directory.path() / name);
  };
  LatestInS3 latest{ManifestNumberIn(found.latest->name)};
  std::string copied = found.newer_numbered;
  if (found.plain_is_newer) {
    // Our own copies of manifest.json have a number.
    ASSIGN_OR_RETURN(Manifest plain, read(kManifestFile));
    if (plain.number == 0) copied = kManifestFile;
  }
  if (found.has_save() && !copied.empty()) {
    return FailedPrecondition(
        "{} has two saves, since one was copied over another; to use the copied one, delete every "
        "manifest but {}, and otherwise delete that",
        directory.path().native(), copied);
  }
  if (!found.has_save() && copied.empty()) return latest;
  ASSIGN_OR_RETURN(latest.manifest, read(copied.empty() ? found.latest->name : copied));
  return latest;
}

}  // namespace

StatusOr<LatestInS3> ReadLatestInS3(const SaveDirectory& directory) {
  ASSIGN_OR_RETURN(Candidates found, ListCandidates(directory));
  for (int reads = 1;; ++reads) {
    StatusOr<LatestInS3> latest = ReadCandidate(directory, found);
    if (latest.ok() || reads == kMostReads) return latest;
    const std::string before = found.Fingerprint();
    ASSIGN_OR_RETURN(found, ListCandidates(directory));
    if (found.Fingerprint() == before) return latest;
  }
}

StatusOr<std::string> FingerprintInS3(const SaveDirectory& directory) {
  ASSIGN_OR_RETURN(const Candidates found, ListCandidates(directory));
  return found.Fingerprint();
}

}  // namespace sparsekv
