#include "engine/job/upload.h"

namespace sparsekv {
namespace {

// Returns the partitions that each part's rows may land in, by the name of its file. It leaves out
// dense variables, whose keys change if they are loaded under another name.
std::map<std::string, PartitionRange> RangesOfParts(const Manifest& manifest) {
  std::map<std::string, PartitionRange> ranges;
  for (const auto& [name, variable] : manifest.variables) {
    if (variable.spec.shape) continue;
    for (const Layer& layer : variable.layers) {
      for (const Part& part : layer.parts) ranges[part.file.name] = part.partitions;
    }
  }
  return ranges;
}

}  // namespace

Status SendSave(JobSession& session, const std::string& path, std::string_view source) {
  ASSIGN_OR_RETURN(const auto directory, SaveDirectory::Resolve(Files(), std::nullopt, path));
  ASSIGN_OR_RETURN(Manifest manifest, directory.Read());
  if (!source.empty()) {
    const auto found = manifest.variables.find(source);
    if (found == manifest.variables.end()) return NoSuchVariable(source, manifest.variables);
    manifest = {.variables = {*found}};
  }
  RETURN_IF_ERROR(session.RunOnAll({.attachment = SealManifest(manifest)}).status());
  const std::map<std::string, PartitionRange> ranges = RangesOfParts(manifest);
  for (const StoredFile& file : manifest.Contents()) {
    ASSIGN_OR_RETURN(const std::string bytes, directory.ReadFile(file));
    const auto range = ranges.find(file.name);
    JobSession::Commands commands;
    for (uint32_t i = 0; i < session.count(); ++i) {
      const bool needed = range == ranges.end() ||
                          range->second.Overlaps(PartitionRange().Piece(i, session.count()));
      commands[i] = {.attachment = needed ? bytes : ""};
    }
    RETURN_IF_ERROR(session.Run(std::move(commands)).status());
  }
  return OkStatus();
}

StatusOr<SaveDirectory> ReceiveSave(Job& job, const Path& path) {
  ASSIGN_OR_RETURN(const auto directory, SaveDirectory::Resolve(Files(), std::nullopt, path));
  const auto receive = [&](std::string_view name) -> Status {
    ASSIGN_OR_RETURN(const JobMessage* command, job.NextCommand());
    if (!command->attachment) return InvalidArgument("the upload lacks {}", name);
    ASSIGN_OR_RETURN(const auto file, directory.files().Create(path / name));
    RETURN_IF_ERROR(file->Append(AsBytes(*command->attachment)));
    job.Reply({});
    return OkStatus();
  };
  RETURN_IF_ERROR(receive(kManifestFile));
  ASSIGN_OR_RETURN(const Manifest manifest, directory.Read());
  for (const StoredFile& file : manifest.Contents()) RETURN_IF_ERROR(receive(file.name));
  return directory;
}

}  // namespace sparsekv
