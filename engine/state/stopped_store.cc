#include "engine/state/stopped_store.h"

#include <nlohmann/json.hpp>

#include "base/scratch_directory.h"
#include "engine/save/part_file.h"
#include "engine/save/save_directory.h"
#include "engine/state/data_directory.h"
#include "engine/variable/bulk_rows.h"

namespace sparsekv {
namespace {

// A save or a data directory, described in the same way. Only a data directory has a `point`.
struct Contents {
  std::unique_ptr<FileLock> lock;
  Manifest manifest;
  Path root;  // Of the save, or of the directory's store.
  Path parts_directory;
  std::optional<RecoveryPoint> point;
  Files files;
};

StatusOr<Contents> ReadContents(const Files& files, const Path& directory) {
  Contents contents{.root = directory, .parts_directory = directory, .files = files};
  if (!IsDataDirectory(files, directory)) {
    ASSIGN_OR_RETURN(const SaveDirectory save,
                     SaveDirectory::Resolve(files, std::nullopt, directory));
    ASSIGN_OR_RETURN(contents.manifest, save.Read());
    contents.files = save.files();
    return contents;
  }
  ASSIGN_OR_RETURN(StoppedStore stopped, HoldStoppedStore(files, directory));
  contents.lock = std::move(stopped.lock);
  RecoveryPoint& point = stopped.point;
  contents.root = stopped.root;
  contents.parts_directory = point.DirectoryIn(stopped.root);
  for (const RecoveryPoint::Entry& entry : point.variables)
    contents.manifest.variables[entry.name] = entry.saved;
  contents.point = std::move(point);
  return contents;
}

StatusOr<LogContents> CheckLog(const Files& files, const Path& directory,
                               const RecoveryPoint& point, std::vector<LoggedLoad>& loads) {
  const auto visit = [&](Receipt, const LogRecord& record) -> Status {
    if (record.catalog_change.empty()) return OkStatus();
    ASSIGN_OR_RETURN(const Json change, ParseJson(record.catalog_change));
    return CatchBadJson([&] {
      for (const Json& edit : EditsOfChange(change)) {
        if (edit.contains("load")) loads.push_back(DecodeLoad(edit));
      }
      return OkStatus();
    });
  };
  return ReadLog(files, directory / kLogDirectory, point.position, visit);
}

// Counts the rows that a save's layers add up to. It applies their keys, without values, to a table
// that spills to the temporary directory.
class RowCounter {
 public:
  Status Apply(const Part& part, std::span<const Key> keys) {
    if (!table_) {
      ASSIGN_OR_RETURN(scratch_, ScratchDirectory::In({}));
      ASSIGN_OR_RETURN(tiers_, Tiers::Open({.memory_bytes = kBudgetBytes,
                                            .directory = scratch_->path(),
                                            .files = Files()}));
      tiers_->StopPurging();
      table_ = tiers_->NewTable({});
    }
    if (part.erased()) return EraseRows(*table_, keys);
    return PutRows(*table_, keys, [&](size_t, std::byte*) { return part.row_kind; });
  }
  KeyCount keys() const { return table_ ? table_->stats().keys : KeyCount(); }

 private:
  static constexpr size_t kBudgetBytes = 384 * kMiB;

  std::unique_ptr<ScratchDirectory> scratch_;
  std::unique_ptr<Tiers> tiers_;
  std::shared_ptr<Table> table_;
};

Path ServerIn(const Path& folder, size_t index) { return folder / fmt::format("server-{}", index); }

// Under etcd, a folder's number says nothing of its share. Each share's last primary has all of its
// writes.
StatusOr<std::vector<StoppedStore>> HoldLastPrimaries(const Files& files, const Path& folder) {
  std::map<uint32_t, std::pair<uint64_t, Path>> latest;  // By share, the term and the directory.
  ASSIGN_OR_RETURN(const auto names, files.List(folder));
  for (const std::string& name : names) {
    if (!IsNumbered(name, "server-")) continue;
    ASSIGN_OR_RETURN(const auto copy, ReadCopyMarker(files, folder / name));
    if (copy && copy->share && copy->led_term != 0)
      latest[*copy->share] = std::max(latest[*copy->share], {copy->led_term, folder / name});
  }
  std::vector<StoppedStore> servers;
  for (uint32_t share = 0; servers.empty() || share < servers[0].point.server_count; ++share) {
    if (!latest.contains(share))
      return DataLoss("{} has no directory of a primary of share {}", folder.native(), share);
    ASSIGN_OR_RETURN(servers.emplace_back(), HoldStoppedStore(files, latest[share].second));
  }
  return servers;
}

bool IsCopy(const Files& files, const Path& directory) {
  return files.Exists(directory / kCopyFile).value_or(false);
}

// Returns the servers' data directories, and leaves them unlocked.
StatusOr<std::vector<Path>> ListServers(const Files& files, const Path& folder) {
  ASSIGN_OR_RETURN(const std::vector<StoppedStore> servers, HoldStoppedServers(files, folder));
  std::vector<Path> roots;
  roots.reserve(servers.size());
  for (const StoppedStore& server : servers) roots.push_back(server.root);
  return roots;
}

StatusOr<DirectorySummary> SummarizeServers(const Files& files, const Path& folder) {
  ASSIGN_OR_RETURN(const std::vector<Path> roots, ListServers(files, folder));
  DirectorySummary total;
  for (const Path& root : roots) {
    ASSIGN_OR_RETURN(const DirectorySummary one, Summarize(files, root));
    total.bytes += one.bytes;
    total.log_records += one.log_records;
  }
  return total;
}

StatusOr<Verification> VerifyServers(const Files& files, const Path& folder,
                                     absl::FunctionRef<void(uint64_t bytes)> progress) {
  ASSIGN_OR_RETURN(const std::vector<Path> roots, ListServers(files, folder));
  Verification total;
  for (const Path& root : roots) {
    ASSIGN_OR_RETURN(const Verification one,
                     Verify(files, root, [&](uint64_t bytes) { progress(total.bytes + bytes); }));
    total.files += one.files;
    total.bytes += one.bytes;
    total.problems.insert(total.problems.end(), one.problems.begin(), one.problems.end());
  }
  return total;
}

}  // namespace

bool IsFolderOfServers(const Files& files, const Path& directory) {
  return !IsDataDirectory(files, directory) &&
         !files.Exists(directory / kManifestFile).value_or(false) &&
         (IsDataDirectory(files, ServerIn(directory, 0)) || IsCopy(files, ServerIn(directory, 0)));
}

bool IsDataDirectory(const Files& files, const Path& directory) {
  const StatusOr<Path> found = FindStore(files, directory);
  const Path root = found.value_or(directory);
  return absl::IsFailedPrecondition(found.status()) ||
         files.Exists(root / kLockFile).value_or(false) ||
         files.Exists(root / kRecoveryFile).value_or(false);
}

StatusOr<StoppedStore> HoldStoppedStore(const Files& files, const Path& directory) {
  ASSIGN_OR_RETURN(const Path root, FindStore(files, directory));
  StoppedStore stopped{root};
  ASSIGN_OR_RETURN(const bool has_lock_file, files.Exists(root / kLockFile));
  if (has_lock_file) {
    ASSIGN_OR_RETURN(stopped.lock, FileLock::TryAcquire(root / kLockFile));
    if (!stopped.lock)
      return FailedPrecondition(
          "{} is in use by a running store; give its address as grpc://host:port",
          directory.native());
  }
  ASSIGN_OR_RETURN(stopped.point, ReadRecoveryPoint(files, root));
  return stopped;
}

StatusOr<std::vector<StoppedStore>> HoldStoppedServers(const Files& files, const Path& folder) {
  if (IsCopy(files, ServerIn(folder, 0))) return HoldLastPrimaries(files, folder);
  std::vector<StoppedStore> servers;
  for (uint32_t index = 0, count = 1; index < count; ++index) {
    const Path root = ServerIn(folder, index);
    if (!IsDataDirectory(files, root))
      return DataLoss("{} is missing, and has the rows of one of {} servers", root.native(), count);
    ASSIGN_OR_RETURN(servers.emplace_back(), HoldStoppedStore(files, root));
    const RecoveryPoint& point = servers.back().point;
    if (index == 0) count = point.server_count;
    if (point.server_index != index || point.server_count != count) {
      return InvalidArgument("{} is the directory of server {} of {}, and not of server {} of {}",
                             root.native(), point.server_index, point.server_count, index, count);
    }
  }
  return servers;
}

StatusOr<DirectorySummary> Summarize(const Files& files, const Path& directory) {
  if (IsFolderOfServers(files, directory)) return SummarizeServers(files, directory);
  ASSIGN_OR_RETURN(const Contents contents, ReadContents(files, directory));
  DirectorySummary summary{.is_save = !contents.point, .variables = contents.manifest.variables};
  for (const StoredFile& file : contents.manifest.Contents()) summary.bytes += file.bytes;
  if (contents.manifest.attachment) summary.attachment_bytes = contents.manifest.attachment->bytes;
  if (!contents.point) return summary;

  for (const StoredFile& file : contents.point->rocksdb_files) summary.bytes += file.bytes;
  std::vector<LoggedLoad> loads;
  ASSIGN_OR_RETURN(const LogContents log, CheckLog(files, contents.root, *contents.point, loads));
  for (const LogSegment& segment : log.segments) summary.bytes += segment.bytes;
  summary.log_records = log.last_position - contents.point->position;
  return summary;
}

StatusOr<Verification> Verify(const Files& files, const Path& directory,
                              absl::FunctionRef<void(uint64_t bytes)> progress) {
  if (IsFolderOfServers(files, directory)) return VerifyServers(files, directory, progress);
  ASSIGN_OR_RETURN(const Contents contents, ReadContents(files, directory));
  Verification result{.files = 1};
  const auto note = [&](const Status& status, uint64_t bytes) {
    if (!status.ok()) result.problems.push_back(status);
    ++result.files;
    progress(result.bytes += bytes);
  };
  PartReader reader;
  // A damaged part goes into `result`. Only `counter`, if there is one, can make this fail.
  const auto check_parts = [&](const Path& folder, const SavedVariable& saved,
                               const PartLoading& how, PartitionRange range,
                               RowCounter* counter) -> Status {
    const Layout layout(saved.spec);
    for (const Part* part : PartsToLoad(saved, how, range)) {
      const Status read = reader.Read(contents.files, folder / part->file.name, *part, layout);
      note(read, part->file.bytes);
      if (read.ok() && counter != nullptr) RETURN_IF_ERROR(counter->Apply(*part, reader.keys()));
    }
    return OkStatus();
  };

  if (!contents.point) {
    for (const auto& [name, saved] : contents.manifest.variables) {
      const bool has_increments = saved.layers.size() > 1;
      const size_t problems_before = result.problems.size();
      RowCounter counter;
      RETURN_IF_ERROR(check_parts(directory, saved, {}, {}, has_increments ? &counter : nullptr));
      const Status counted =
          saved.CheckCount(has_increments ? counter.keys() : saved.layers[0].keys());
      if (!counted.ok() && result.problems.size() == problems_before) {
        result.problems.push_back(
            WithContext(InVariable(counted, name), (directory / kManifestFile).native()));
      }
    }
    if (const auto& file = contents.manifest.attachment)
      note(CheckContents(contents.files, directory / file->name, *file), file->bytes);
    return result;
  }
  for (const auto& [name, saved] : contents.manifest.variables)
    RETURN_IF_ERROR(check_parts(contents.parts_directory, saved, {}, {}, nullptr));
  for (const StoredFile& file : contents.point->rocksdb_files) {
    note(CheckContents(files, contents.point->RocksDbIn(contents.root) / file.name, file),
         file.bytes);
  }
  std::vector<LoggedLoad> loads;
  const StatusOr<LogContents> log = CheckLog(files, contents.root, *contents.point, loads);
  const PartitionRange share =
      PartitionRange().Piece(contents.point->server_index, contents.point->server_count);
  for (const LoggedLoad& load : loads) {
    for (const LoadPlan& plan : load.plans)
      RETURN_IF_ERROR(
          check_parts(contents.root / load.directory, plan.saved, plan.how, share, nullptr));
  }
  note(log.status(), 0);
  for (const LogSegment& segment : log.value_or(LogContents()).segments)
    note(OkStatus(), segment.bytes);
  return result;
}

}  // namespace sparsekv
