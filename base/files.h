// File access for the whole store. It is built on RocksDB's FileSystem, so a test that replaces the
// FileSystem intercepts both our files and RocksDB's.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/descriptor.h"
#include "base/status.h"

namespace rocksdb {
class FileSystem;
class FSRandomAccessFile;
class FSWritableFile;
class Status;
}  // namespace rocksdb

namespace sparsekv {

using Path = std::filesystem::path;

// A full disk becomes ResourceExhausted, corruption becomes DataLoss, and any other failure an
// IoError.
Status FromRocksDb(const rocksdb::Status& status);

// Refuses a URL, such as gs://bucket/x, which would become a local folder named "gs:". Call it on a
// user's path before making the path absolute.
Status CheckLocalPath(std::string_view path);

// Unbuffered, so appended bytes survive a crash of the process. Sync and Append may run at once.
class OutputFile {
 public:
  OutputFile(std::unique_ptr<rocksdb::FSWritableFile> file, Path path);
  ~OutputFile();

  Status Append(Bytes bytes);
  // Nothing may be appended afterwards.
  Status Truncate(uint64_t size);
  Status Sync();

 private:
  std::unique_ptr<rocksdb::FSWritableFile> file_;
  Path path_;
};

// Thread-safe.
class InputFile {
 public:
  InputFile(std::unique_ptr<rocksdb::FSRandomAccessFile> file, Path path, uint64_t size);
  ~InputFile();

  // Fills `out`, or fails.
  Status Read(uint64_t offset, MutableBytes out) const;
  uint64_t size() const { return size_; }

 private:
  std::unique_ptr<rocksdb::FSRandomAccessFile> file_;
  Path path_;
  uint64_t size_;
};

// Thread-safe and cheap to copy. Every error names its file.
class Files {
 public:
  // Null means the real disk.
  explicit Files(std::shared_ptr<rocksdb::FileSystem> system = nullptr, size_t transfers = 1);

  StatusOr<std::unique_ptr<OutputFile>> Create(const Path& path) const;
  StatusOr<std::unique_ptr<InputFile>> Open(const Path& path) const;
  StatusOr<std::string> ReadAll(const Path& path, size_t limit_bytes) const;
  StatusOr<uint64_t> ChecksumOf(const Path& path) const;
  // Syncs the contents, but not the directory.
  Status WriteAll(const Path& path, Bytes contents) const;
  // WriteAll to `scratch`, rename it to `path`, and sync the directory.
  Status Replace(const Path& path, const Path& scratch, Bytes contents) const;
  // Makes a hard link, or a copy if linking fails.
  Status LinkOrCopy(const Path& from, const Path& to) const;
  Status Copy(const Path& from, const Path& to) const;
  Status Sync(const Path& path) const;
  Status Remove(const Path& path) const;

  StatusOr<bool> Exists(const Path& path) const;
  // Returns the names of the directory's entries, sorted.
  StatusOr<std::vector<std::string>> List(const Path& directory) const;
  // Also creates missing parents, and syncs each new entry to disk.
  Status CreateDirectories(const Path& directory) const;
  Status CreatePrivateDirectory(const Path& directory) const;
  Status SyncDirectory(const Path& directory) const;
  // Does not follow symbolic links. A missing directory is no error.
  Status RemoveTree(const Path& directory) const;

  const std::shared_ptr<rocksdb::FileSystem>& system() const { return system_; }
  // How many files to read or sync at once. Above 1, a new file stays in memory until it is synced.
  size_t transfers() const { return transfers_; }

 private:
  std::shared_ptr<rocksdb::FileSystem> system_;
  size_t transfers_;
};

// Asks the kernel to drop a file's clean pages from its cache, and to start writing the dirty ones.
// Later writes then reuse that memory. Fresh pages would push other files out of the cache or, in a
// virtual machine, fault on the host. It is only advice, so it need not go through Files.
void DropFromPageCache(int descriptor);
void DropFromPageCache(const Path& path);

// Removes all permissions of the group and of other users. Does nothing to a file that another user
// owns, or on a file system without permissions.
void MakePrivate(const Path& path);

// An exclusive flock on an existing file or directory, which also excludes this process's other
// FileLocks. It is released when the object is destroyed or the process ends. A forked child does
// not inherit it.
class FileLock {
 public:
  // Null if someone else holds it.
  static StatusOr<std::unique_ptr<FileLock>> TryAcquire(const Path& path);
  explicit FileLock(absl::FunctionRef<int()> open) : descriptor_(open) {}
  ~FileLock();

 private:
  Descriptor descriptor_;
};

}  // namespace sparsekv
