#include "table/rocksdb_files.h"

#include <rocksdb/env.h>
#include <rocksdb/file_system.h>

#include <array>

#include "table/memory_pool.h"

namespace sparsekv {
namespace {

using rocksdb::FileOptions;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;

// As it ingests a file, RocksDB reads the first and the last key without checking for errors. If
// one of those reads fails, it aborts, or records a wrong range and so hides the file's rows. This
// class reads both ends of the file beforehand, where an error is safe.
class WithEndsInMemory final : public rocksdb::FSRandomAccessFileOwnerWrapper {
 public:
  using FSRandomAccessFileOwnerWrapper::FSRandomAccessFileOwnerWrapper;

  IOStatus ReadEnds(uint64_t size) {
    // A data block has less than 4 KiB beside its last record. The filter and the index follow the
    // last block, and take less than an eighth of the file.
    constexpr uint64_t kTwoRecords = 2 * kBlockBytes;
    ends_[0].bytes.resize(std::min(size, kTwoRecords));
    ends_[1].bytes.resize(std::min(size, kTwoRecords + size / 8));
    ends_[1].offset = size - ends_[1].bytes.size();
    for (End& end : ends_) {
      rocksdb::Slice read;
      IOStatus status =
          target()->Read(end.offset, end.bytes.size(), {}, &read, end.bytes.data(), nullptr);
      if (!status.ok()) return status;
      if (read.size() != end.bytes.size()) return IOStatus::IOError("a new file is too short");
    }
    return IOStatus::OK();
  }

  IOStatus Read(uint64_t offset, size_t size, const IOOptions& options, rocksdb::Slice* result,
                char* scratch, IODebugContext* debug) const override {
    for (const End& end : ends_) {
      if (offset < end.offset || offset + size > end.offset + end.bytes.size()) continue;
      *result = {scratch, end.bytes.copy(scratch, size, offset - end.offset)};
      return IOStatus::OK();
    }
    return target()->Read(offset, size, options, result, scratch, debug);
  }

 private:
  struct End {
    uint64_t offset = 0;
    std::string bytes;
  };
  std::array<End, 2> ends_;
};

// Nothing opens the live database after a crash. A checkpoint links to its table files, and so
// needs those synced, but has its own directory and its own copy of the manifest.
class UnsyncedFile final : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  using FSWritableFileOwnerWrapper::FSWritableFileOwnerWrapper;
  IOStatus Sync(const IOOptions& /*options*/, IODebugContext* /*debug*/) override { return {}; }
};

class UnsyncedDirectory final : public rocksdb::FSDirectory {
 public:
  IOStatus Fsync(const IOOptions& /*options*/, IODebugContext* /*debug*/) override { return {}; }
  IOStatus Close(const IOOptions& /*options*/, IODebugContext* /*debug*/) override { return {}; }
};

class FileSystem final : public rocksdb::FileSystemWrapper {
 public:
  FileSystem(const std::shared_ptr<rocksdb::FileSystem>& target, Path directory)
      : FileSystemWrapper(target), directory_(std::move(directory)) {}
  const char* Name() const override { return "SparsekvFileSystem"; }

  // RocksDB aborts if the check for its log archive fails with an I/O error. This database never
  // has an archive, so answer without touching the disk.
  IOStatus FileExists(const std::string& path, const IOOptions& options,
                      IODebugContext* debug) override {
    return path.ends_with("/archive") ? IOStatus::NotFound()
                                      : target()->FileExists(path, options, debug);
  }

  IOStatus NewRandomAccessFile(const std::string& path, const FileOptions& options,
                               std::unique_ptr<rocksdb::FSRandomAccessFile>* file,
                               IODebugContext* debug) override {
    if (!IsLive(path, kNewFilePrefix))
      return target()->NewRandomAccessFile(path, options, file, debug);
    uint64_t size = 0;
    IOStatus status = target()->GetFileSize(path, {}, &size, debug);
    if (status.ok()) status = target()->NewRandomAccessFile(path, FileOptions(), file, debug);
    if (!status.ok()) return status;
    auto guarded = std::make_unique<WithEndsInMemory>(std::move(*file));
    status = guarded->ReadEnds(size);
    *file = std::move(guarded);
    return status;
  }

  IOStatus NewWritableFile(const std::string& path, const FileOptions& options,
                           std::unique_ptr<rocksdb::FSWritableFile>* file,
                           IODebugContext* debug) override {
    IOStatus status = target()->NewWritableFile(path, options, file, debug);
    if (status.ok() && IsLive(path, "MANIFEST"))
      *file = std::make_unique<UnsyncedFile>(std::move(*file));
    return status;
  }

  // Ingestion reopens a file only to sync it, which its writer has done.
  IOStatus ReopenWritableFile(const std::string& /*path*/, const FileOptions& /*options*/,
                              std::unique_ptr<rocksdb::FSWritableFile>* /*file*/,
                              IODebugContext* /*debug*/) override {
    return IOStatus::NotSupported();
  }

  IOStatus NewDirectory(const std::string& path, const IOOptions& options,
                        std::unique_ptr<rocksdb::FSDirectory>* directory,
                        IODebugContext* debug) override {
    if (path != directory_) return target()->NewDirectory(path, options, directory, debug);
    *directory = std::make_unique<UnsyncedDirectory>();
    return IOStatus::OK();
  }

 private:
  bool IsLive(const Path& path, std::string_view prefix) const {
    return path.native().starts_with((directory_ / prefix).native());
  }

  const Path directory_;
};

}  // namespace

std::unique_ptr<rocksdb::Env> NewRocksDbEnv(const Files& files, const Path& directory) {
  return rocksdb::NewCompositeEnv(std::make_shared<FileSystem>(files.system(), directory));
}

}  // namespace sparsekv
