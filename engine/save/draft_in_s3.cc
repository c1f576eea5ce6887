// Commits a save in S3, which has no locks and no renames, by creating the manifest with the next
// number. Only one of two such writes can succeed. docs/formats/save.md says why the steps are
// safe.
#include <algorithm>
#include <set>

#include "base/logging.h"
#include "base/s3/s3_client.h"
#include "base/threads.h"
#include "engine/save/draft_save.h"
#include "engine/save/s3_manifests.h"
#include "engine/save/save_names.h"

namespace sparsekv {
namespace {

using Objects = std::vector<S3Object>;
using Names = std::vector<std::string>;

// A save that has written nothing for this long counts as abandoned.
constexpr std::chrono::seconds kLongestSilence = std::chrono::hours(1);
// Each lost race means that another save was committed.
constexpr int kMostRaces = 100;
// A marker is empty until another save revokes it.
constexpr std::string_view kRevoked = "revoked\n";

const S3Object* Find(const Objects& objects, const std::string& name) {
  const auto found = std::ranges::lower_bound(objects, name, {}, &S3Object::name);
  return found != objects.end() && found->name == name ? &*found : nullptr;
}

class DraftInS3 final : public DraftSave {
 public:
  DraftInS3(SaveDirectory directory, uint64_t id) : DraftSave(std::move(directory), id) {}

  ~DraftInS3() override {
    // A manifest that is still on its way needs our files. The marker keeps them until it is
    // revoked.
    if (has_marker_ && !in_doubt_) LogIfError(Sweep(), kSweepFailure);
  }

 private:
  std::string UrlOf(std::string_view name) const { return directory().path() / name; }

  Status Start() override {
    RETURN_IF_ERROR(s3_.PutIfAbsent(UrlOf(marker_), {}).status());
    has_marker_ = true;
    ASSIGN_OR_RETURN(const bool created_twice, s3_.PutIfAbsent(UrlOf(marker_), {}));
    if (created_twice) {
      return FailedPrecondition(
          "the server of {} ignores conditional writes (If-None-Match), so two saves at once could "
          "damage each other; upgrade it",
          directory().path().native());
    }
    ASSIGN_OR_RETURN(const Objects objects, s3_.List(directory().path()));
    RETURN_IF_ERROR(CheckNotRevoked(objects));
    return RevokeAbandoned(objects);
  }

  Status Revoked() const {
    return Aborted("another save into {} took this one for abandoned, or its files were deleted",
                   directory().path().native());
  }

  Status CheckNotRevoked(const Objects& objects) const {
    const S3Object* marker = Find(objects, marker_);
    return marker != nullptr && marker->bytes == 0 ? OkStatus() : Revoked();
  }

  // Our marker was just written, so it gives the time by S3's clock.
  Status RevokeAbandoned(const Objects& objects) {
    const int64_t now = Find(objects, marker_)->modified;
    std::map<uint64_t, int64_t> last_write;
    for (const S3Object& object : objects)
      last_write[IdIn(object.name)] = std::max(last_write[IdIn(object.name)], object.modified);
    for (const S3Object& object : objects) {
      if (!IsMarker(object.name)) continue;
      if (object.bytes == 0) {
        if (now - last_write[IdIn(object.name)] < kLongestSilence.count()) continue;
        RETURN_IF_ERROR(s3_.Put(UrlOf(object.name), AsBytes(kRevoked)));
      }
      revoked_.push_back(object.name);
    }
    return OkStatus();
  }

  Status CheckReadyToCommit(std::span<const StoredFile> added) const {
    ASSIGN_OR_RETURN(const Objects objects, s3_.List(directory().path()));
    RETURN_IF_ERROR(CheckNotRevoked(objects));
    for (const StoredFile& file : added) {
      const S3Object* stored = Find(objects, file.name);
      if (stored == nullptr || stored->bytes != file.bytes)
        return DataLoss("{} is missing or damaged", UrlOf(file.name));
    }
    return OkStatus();
  }

  // Returns false if another save has taken the number.
  StatusOr<bool> CreateManifest(uint64_t number, const std::string& text) {
    const std::string url = UrlOf(NumberedManifestName(number));
    in_doubt_ = true;
    ASSIGN_OR_RETURN(bool is_ours, s3_.PutIfAbsent(url, AsBytes(text)));
    in_doubt_ = false;
    if (!is_ours) {
      // It may be our own, from an attempt whose answer was lost.
      ASSIGN_OR_RETURN(const auto found, directory().files().Open(url));
      std::string stored(found->size() == text.size() ? text.size() : 0, '\0');
      RETURN_IF_ERROR(found->Read(0, std::as_writable_bytes(std::span(stored))));
      is_ours = found->size() == text.size() && stored == text;
    }
    return is_ours;
  }

  Status Replace(std::span<const StoredFile> added, Edit edit) override {
    for (int race = 0; race < kMostRaces; ++race) {
      // Order matters: whoever revokes us after the check must take the next number first.
      ASSIGN_OR_RETURN(const LatestInS3 old, ReadLatestInS3(directory()));
      RETURN_IF_ERROR(CheckReadyToCommit(added));
      ASSIGN_OR_RETURN(std::optional<Manifest> next, edit(old.manifest.value_or(Manifest())));
      if (next) next->number = old.number + 1;
      ASSIGN_OR_RETURN(committed_, CreateManifest(old.number + 1, next ? SealManifest(*next) : ""));
      if (!committed_) continue;
      // Only if our marker is gone can the number have been used and freed again meanwhile.
      ASSIGN_OR_RETURN(const auto marker_bytes, s3_.SizeOf(UrlOf(marker_)));
      committed_ = marker_bytes == 0U;
      if (committed_) return OkStatus();
      RETURN_IF_ERROR(DeleteIfOutdated(old.number + 1));
      return Revoked();
    }
    return Aborted("{} other saves into {} came first", kMostRaces, directory().path().native());
  }

  // Readers would take a late manifest with an old number for a save that a user has copied there.
  Status DeleteIfOutdated(uint64_t number) {
    ASSIGN_OR_RETURN(const Objects manifests, s3_.List(directory().path(), "manifest-"));
    const auto is_later = [&](const S3Object& each) {
      return ManifestNumberIn(each.name) > number;
    };
    if (std::ranges::none_of(manifests, is_later)) return OkStatus();
    return s3_.Delete(UrlOf(NumberedManifestName(number)));
  }

  // Stops at the first failure, since each takes all of its retries.
  Status DeleteAll(const Names& names) {
    Mutex mutex;
    Status status;
    ThreadPool(kS3Transfers - 1, kS3Transfers)
        .ParallelFor(names.size(), kS3Transfers, [&](size_t i) {
          MutexLock lock(mutex);
          if (!status.ok()) return;
          lock.unlock();
          const Status deleted = s3_.Delete(UrlOf(names[i]));
          lock.lock();
          status.Update(deleted);
        });
    return status;
  }

  // A failed save deletes only its own files. One that was committed deletes all that no save
  // needs.
  Status Sweep() {
    // Order matters: a save that has ended during the listing is in the manifest read after it.
    ASSIGN_OR_RETURN(const Objects objects, s3_.List(directory().path()));
    const auto is_own = [&](const S3Object& object) { return WrittenBy(id(), object.name); };
    if (!committed_ && std::ranges::none_of(objects, is_own)) return s3_.Delete(UrlOf(marker_));
    ASSIGN_OR_RETURN(const LatestInS3 latest, ReadLatestInS3(directory()));

    Names ended = committed_ ? revoked_ : Names();
    ended.push_back(marker_);
    std::set<uint64_t> in_progress;
    for (const S3Object& object : objects) {
      if (IsMarker(object.name) && std::ranges::count(ended, object.name) == 0)
        in_progress.insert(IdIn(object.name));
    }
    std::set<std::string> needed;
    for (const StoredFile& file : latest.manifest.value_or(Manifest()).Contents())
      needed.insert(file.name);
    Names unneeded;
    Names manifests;
    for (const S3Object& object : objects) {
      const uint64_t writer = committed_ ? IdIn(object.name) : id();
      if (WrittenBy(writer, object.name) && !in_progress.contains(writer) &&
          !needed.contains(object.name))
        unneeded.push_back(object.name);
      if (ManifestNumberIn(object.name) != 0) manifests.push_back(object.name);
    }
    if (committed_) RETURN_IF_ERROR(UpdatePlainManifest(latest));
    RETURN_IF_ERROR(DeleteAll(unneeded));
    // A save in progress may have read an old number, and must find the next one taken.
    if (committed_ && in_progress.empty() && !manifests.empty()) {
      manifests.pop_back();
      RETURN_IF_ERROR(DeleteAll(manifests));
    }
    return DeleteAll(ended);
  }

  // The copy makes a downloaded folder a save like any other.
  Status UpdatePlainManifest(const LatestInS3& latest) {
    if (!latest.manifest) return s3_.Delete(UrlOf(kManifestFile));
    return s3_.Put(UrlOf(kManifestFile), AsBytes(SealManifest(*latest.manifest)));
  }

  S3Client& s3_ = *directory().s3();
  const std::string marker_ = MarkerName(id());
  Names revoked_;  // The markers of abandoned saves.
  bool has_marker_ = false;
  bool in_doubt_ = false;  // Our manifest may have been written, or may yet be.
  bool committed_ = false;
};

}  // namespace

std::unique_ptr<DraftSave> NewDraftInS3(const SaveDirectory& directory, uint64_t id) {
  return std::make_unique<DraftInS3>(directory, id);
}

}  // namespace sparsekv
