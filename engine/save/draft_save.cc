#include "engine/save/draft_save.h"

#include "base/hash.h"
#include "base/sizes.h"
#include "engine/save/s3_manifests.h"
#include "engine/save/save_names.h"

namespace sparsekv {
namespace {

// Refuses to replace a save that has rows with one that has none. Otherwise a store that restarted
// empty could destroy the only checkpoint. Dense rows alone do not count as having rows, since
// trainers create their dense variables again at startup.
Status CheckNotEmptying(const DraftSave::Contents& contents, const Manifest& old,
                        const Path& path) {
  struct Rows {
    uint64_t all = 0;
    uint64_t sparse = 0;
    void Add(const SavedVariable& variable) {
      all += variable.rows;
      sparse += variable.spec.shape ? 0 : variable.rows;
    }
  };
  Rows saved;
  Rows replaced;
  for (const auto& [name, variable] : contents.variables) saved.Add(variable);
  for (const auto& [name, variable] : old.variables) {
    const bool saved_again = contents.variables.contains(name);
    // An increment builds on this store's own last save, so any missing rows were really erased.
    // `bases` also lists saved variables that the store lacks, and those are not increments.
    if (saved_again && contents.bases.contains(name)) continue;
    if (saved_again || contents.replaces_all) replaced.Add(variable);
  }
  if ((saved.all != 0 || replaced.all == 0) && (saved.sparse != 0 || replaced.sparse == 0))
    return OkStatus();
  return FailedPrecondition(
      "the store has no rows to save{}, and would replace {} in {}. If it has restarted, load that "
      "save; otherwise delete it, or save to another directory",
      saved.all == 0 ? "" : " but those of dense variables", FormatCount(replaced.all),
      path.native());
}

// Puts the old save's layers in front of each increment in `next`.
Status AddLayers(const DraftSave::Contents& contents, const Manifest& old, Manifest& next) {
  for (const auto& [name, base] : contents.bases) {
    if (!contents.variables.contains(name)) continue;
    const auto saved = old.variables.find(name);
    if (saved == old.variables.end() || saved->second.layers.back().id != base) {
      return Aborted("another save replaced \"{}\" while this increment was written; save again",
                     name);
    }
    std::vector<Layer>& layers = next.variables.at(name).layers;
    layers.insert(layers.begin(), saved->second.layers.begin(), saved->second.layers.end());
  }
  return OkStatus();
}

}  // namespace

StatusOr<std::unique_ptr<DraftSave>> DraftSave::Begin(const SaveDirectory& directory, uint64_t id) {
  auto draft = (directory.s3() != nullptr ? NewDraftInS3 : NewDraftOnDisk)(directory, id);
  RETURN_IF_ERROR(draft->Start());
  return draft;
}

Status DraftSave::Commit(const Contents& contents) {
  const Path& path = directory_.path();
  Manifest added{.variables = contents.variables};
  if (contents.attachment) {
    const Bytes bytes = AsBytes(*contents.attachment);
    added.attachment = {AttachmentName(id_), bytes.size(), HashBytes(bytes)};
    RETURN_IF_ERROR(directory_.files().WriteAll(path / added.attachment->name, bytes));
  }
  return Replace(added.Contents(), [&](const Manifest& old) -> StatusOr<std::optional<Manifest>> {
    RETURN_IF_ERROR(CheckNotEmptying(contents, old, path));
    Manifest next = contents.replaces_all ? Manifest() : Manifest{old.variables, old.attachment};
    for (const auto& [name, variable] : contents.variables) next.variables[name] = variable;
    RETURN_IF_ERROR(AddLayers(contents, old, next));
    if (added.attachment) next.attachment = added.attachment;
    return next;
  });
}

Status DraftSave::CommitDeletion() {
  return Replace({}, [](const Manifest&) { return std::optional<Manifest>(); });
}

Status DeleteSave(const SaveDirectory& directory) {
  // Checked first, since Begin would create a directory that does not exist.
  // In S3, a deletion that was cut short leaves files, and a second one finishes it.
  if (directory.s3() == nullptr || ReadLatestInS3(directory).value_or(LatestInS3()).number == 0)
    RETURN_IF_ERROR(directory.Read().status());
  ASSIGN_OR_RETURN(auto draft, DraftSave::Begin(directory, RandomId()));
  RETURN_IF_ERROR(draft->CommitDeletion());
  draft.reset();
  // This fails if other files remain, which is no error.
  std::error_code ignored;
  if (!directory.is_root() && directory.s3() == nullptr)
    std::filesystem::remove(directory.path(), ignored);
  return OkStatus();
}

}  // namespace sparsekv
