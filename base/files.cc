#include "base/files.h"

#include <fcntl.h>
#include <rocksdb/file_system.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <system_error>

#include "base/hash.h"

namespace sparsekv {
namespace {

// Converts `status`, and adds the file's name unless the message already has it.
Status OnFile(const rocksdb::Status& status, const Path& path) {
  const Status converted = FromRocksDb(status);
  if (converted.ok() || MessageOf(converted).find(path.native()) != std::string_view::npos) {
    return converted;
  }
  return WithContext(converted, path.native());
}

Status ForEachPiece(const Files& files, const Path& path, absl::FunctionRef<Status(Bytes)> use) {
  ASSIGN_OR_RETURN(const auto file, files.Open(path));
  const Buffer<std::byte> buffer(kMiB);
  for (uint64_t offset = 0; offset < file->size(); offset += buffer.size()) {
    const MutableBytes piece = buffer.span().first(std::min(buffer.size(), file->size() - offset));
    RETURN_IF_ERROR(file->Read(offset, piece));
    RETURN_IF_ERROR(use(piece));
  }
  return OkStatus();
}

}  // namespace

Status FromRocksDb(const rocksdb::Status& status) {
  if (status.ok()) return OkStatus();
  if (status.IsNoSpace()) return ResourceExhausted("{}", status.ToString());
  if (status.IsCorruption()) return DataLoss("{}", status.ToString());
  return IoError("{}", status.ToString());
}

Status CheckLocalPath(std::string_view path) {
  if (path.find('\0') != std::string_view::npos)
    return InvalidArgument("a path cannot hold a null character");
  // Looks for ":/" and not "://", since Python's pathlib drops the second slash.
  const std::string_view scheme = path.substr(0, path.find(":/"));
  const auto in_scheme = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '+' || c == '-' || c == '.';
  };
  if (scheme == path || scheme.empty() || !std::ranges::all_of(scheme, in_scheme))
    return OkStatus();
  return InvalidArgument(
      "{} is a URL, and the scheme \"{}\" is not supported here; give the path of a local or "
      "mounted folder",
      path, scheme);
}

OutputFile::OutputFile(std::unique_ptr<rocksdb::FSWritableFile> file, Path path)
    : file_(std::move(file)), path_(std::move(path)) {}

// Close's error can be ignored: a caller that needs the bytes on disk has called Sync, which
// reports the same failures.
OutputFile::~OutputFile() { file_->Close({}, nullptr).PermitUncheckedError(); }

Status OutputFile::Append(Bytes bytes) {
  return OnFile(file_->Append(rocksdb::Slice(AsText(bytes)), {}, nullptr), path_);
}

Status OutputFile::Truncate(uint64_t size) {
  return OnFile(file_->Truncate(size, {}, nullptr), path_);
}

Status OutputFile::Sync() { return OnFile(file_->Sync({}, nullptr), path_); }

void DropFromPageCache(int descriptor) { posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED); }

void DropFromPageCache(const Path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return;
  DropFromPageCache(file);
  close(file);
}

void MakePrivate(const Path& path) {
  using std::filesystem::perms;
  std::error_code ignored;
  permissions(path, perms::group_all | perms::others_all, std::filesystem::perm_options::remove,
              ignored);
}

InputFile::InputFile(std::unique_ptr<rocksdb::FSRandomAccessFile> file, Path path, uint64_t size)
    : file_(std::move(file)), path_(std::move(path)), size_(size) {}

InputFile::~InputFile() = default;

Status InputFile::Read(uint64_t offset, MutableBytes out) const {
  if (out.empty()) return OkStatus();
  char* scratch = reinterpret_cast<char*>(out.data());
  rocksdb::Slice read;
  RETURN_IF_ERROR(OnFile(file_->Read(offset, out.size(), {}, &read, scratch, nullptr), path_));
  if (read.size() != out.size()) return DataLoss("{} is cut short", path_.native());
  if (read.data() != scratch) std::memcpy(scratch, read.data(), read.size());
  return OkStatus();
}

Files::Files(std::shared_ptr<rocksdb::FileSystem> system, size_t transfers)
    : system_(system ? std::move(system) : rocksdb::FileSystem::Default()), transfers_(transfers) {}

StatusOr<std::unique_ptr<OutputFile>> Files::Create(const Path& path) const {
  std::unique_ptr<rocksdb::FSWritableFile> file;
  rocksdb::FileOptions options;
  options.use_mmap_writes = false;
  RETURN_IF_ERROR(OnFile(system_->NewWritableFile(path, options, &file, nullptr), path));
  return std::make_unique<OutputFile>(std::move(file), path);
}

StatusOr<std::unique_ptr<InputFile>> Files::Open(const Path& path) const {
  std::unique_ptr<rocksdb::FSRandomAccessFile> file;
  RETURN_IF_ERROR(OnFile(system_->NewRandomAccessFile(path, {}, &file, nullptr), path));
  uint64_t size = 0;
  RETURN_IF_ERROR(OnFile(system_->GetFileSize(path, {}, &size, nullptr), path));
  return std::make_unique<InputFile>(std::move(file), path, size);
}

StatusOr<std::string> Files::ReadAll(const Path& path, size_t limit_bytes) const {
  ASSIGN_OR_RETURN(const auto file, Open(path));
  if (file->size() > limit_bytes) {
    return DataLoss("{} has {} bytes; the limit is {}", path.native(), file->size(), limit_bytes);
  }
  std::string contents(file->size(), '\0');
  RETURN_IF_ERROR(file->Read(0, std::as_writable_bytes(std::span(contents))));
  return contents;
}

StatusOr<uint64_t> Files::ChecksumOf(const Path& path) const {
  Checksum checksum;
  RETURN_IF_ERROR(ForEachPiece(*this, path, [&](Bytes piece) {
    checksum.Add(piece);
    return OkStatus();
  }));
  return checksum.value();
}

Status Files::WriteAll(const Path& path, Bytes contents) const {
  ASSIGN_OR_RETURN(const auto file, Create(path));
  RETURN_IF_ERROR(file->Append(contents));
  return file->Sync();
}

Status Files::Replace(const Path& path, const Path& scratch, Bytes contents) const {
  RETURN_IF_ERROR(WriteAll(scratch, contents));
  RETURN_IF_ERROR(OnFile(system_->RenameFile(scratch, path, {}, nullptr), path));
  return SyncDirectory(path.parent_path());
}

Status Files::LinkOrCopy(const Path& from, const Path& to) const {
  return system_->LinkFile(from, to, {}, nullptr).ok() ? OkStatus() : Copy(from, to);
}

Status Files::Copy(const Path& from, const Path& to) const {
  ASSIGN_OR_RETURN(const auto copy, Create(to));
  RETURN_IF_ERROR(ForEachPiece(*this, from, [&](Bytes piece) { return copy->Append(piece); }));
  return copy->Sync();
}

Status Files::Sync(const Path& path) const {
  // ReopenWritableFile would create a missing file, so check first.
  RETURN_IF_ERROR(OnFile(system_->FileExists(path, {}, nullptr), path));
  std::unique_ptr<rocksdb::FSWritableFile> file;
  rocksdb::FileOptions options;
  options.use_mmap_writes = false;
  RETURN_IF_ERROR(OnFile(system_->ReopenWritableFile(path, options, &file, nullptr), path));
  return OutputFile(std::move(file), path).Sync();
}

Status Files::Remove(const Path& path) const {
  return OnFile(system_->DeleteFile(path, {}, nullptr), path);
}

StatusOr<bool> Files::Exists(const Path& path) const {
  const rocksdb::IOStatus status = system_->FileExists(path, {}, nullptr);
  if (status.IsNotFound()) return false;
  RETURN_IF_ERROR(OnFile(status, path));
  return true;
}

StatusOr<std::vector<std::string>> Files::List(const Path& directory) const {
  std::vector<std::string> names;
  RETURN_IF_ERROR(OnFile(system_->GetChildren(directory, {}, &names, nullptr), directory));
  std::sort(names.begin(), names.end());
  return names;
}

Status Files::CreateDirectories(const Path& directory) const {
  ASSIGN_OR_RETURN(const bool exists, Exists(directory));
  if (exists) return OkStatus();
  const Path parent = directory.has_parent_path() ? directory.parent_path() : ".";
  if (parent != directory) RETURN_IF_ERROR(CreateDirectories(parent));
  RETURN_IF_ERROR(OnFile(system_->CreateDirIfMissing(directory, {}, nullptr), directory));
  return SyncDirectory(parent);
}

Status Files::CreatePrivateDirectory(const Path& directory) const {
  RETURN_IF_ERROR(CreateDirectories(directory));
  MakePrivate(directory);
  return OkStatus();
}

Status Files::SyncDirectory(const Path& directory) const {
  std::unique_ptr<rocksdb::FSDirectory> handle;
  RETURN_IF_ERROR(OnFile(system_->NewDirectory(directory, {}, &handle, nullptr), directory));
  const Status synced = OnFile(handle->Fsync({}, nullptr), directory);
  handle->Close({}, nullptr).PermitUncheckedError();
  return synced;
}

Status Files::RemoveTree(const Path& directory) const {
  std::error_code error;
  const std::filesystem::file_status kind = std::filesystem::symlink_status(directory, error);
  if (kind.type() == std::filesystem::file_type::not_found) return OkStatus();
  if (!std::filesystem::is_directory(kind)) return Remove(directory);
  ASSIGN_OR_RETURN(const auto names, List(directory));
  for (const std::string& name : names) RETURN_IF_ERROR(RemoveTree(directory / name));
  return OnFile(system_->DeleteDir(directory, {}, nullptr), directory);
}

StatusOr<std::unique_ptr<FileLock>> FileLock::TryAcquire(const Path& path) {
  const auto failure = [&] {
    return IoError("cannot lock {}: {}", path.native(), std::generic_category().message(errno));
  };
  auto lock = std::make_unique<FileLock>([&] {
    // NFS can lock only a file that is open for writing. A directory can only be opened for
    // reading.
    const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    return descriptor >= 0 ? descriptor : open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
  });
  if (lock->descriptor_.get() < 0) return failure();
  if (flock(lock->descriptor_.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno == EWOULDBLOCK) return nullptr;
  return failure();
}

// A newly forked child shares the lock until it closes its descriptor, so closing ours might not
// release the lock.
FileLock::~FileLock() { flock(descriptor_.get(), LOCK_UN); }

}  // namespace sparsekv
