#include "base/s3/s3_files.h"

#include <rocksdb/file_system.h>

namespace sparsekv {
namespace {

using rocksdb::FileOptions;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;
using rocksdb::Slice;

IOStatus ToRocksDb(const Status& status) {
  return status.ok() ? IOStatus::OK() : IOStatus::IOError(Slice(MessageOf(status)));
}

class Upload final : public rocksdb::FSWritableFile {
 public:
  Upload(std::shared_ptr<S3Client> client, std::string url)
      : client_(std::move(client)), url_(std::move(url)) {}

  using FSWritableFile::Append;
  IOStatus Append(const Slice& data, const IOOptions&, IODebugContext*) override {
    contents_.append(data.data(), data.size());
    return IOStatus::OK();
  }
  IOStatus Sync(const IOOptions&, IODebugContext*) override {
    return ToRocksDb(client_->Put(url_, AsBytes(contents_)));
  }
  IOStatus Flush(const IOOptions&, IODebugContext*) override { return IOStatus::OK(); }
  IOStatus Close(const IOOptions&, IODebugContext*) override { return IOStatus::OK(); }
  uint64_t GetFileSize(const IOOptions&, IODebugContext*) override { return contents_.size(); }

 private:
  const std::shared_ptr<S3Client> client_;
  const std::string url_;
  std::string contents_;
};

class Download final : public rocksdb::FSRandomAccessFile {
 public:
  Download(std::shared_ptr<S3Client> client, std::string url)
      : client_(std::move(client)), url_(std::move(url)) {}

  IOStatus Read(uint64_t offset, size_t size, const IOOptions&, Slice* result, char* scratch,
                IODebugContext*) const override {
    *result = Slice(scratch, size);
    return ToRocksDb(client_->Read(url_, offset, std::as_writable_bytes(std::span(scratch, size))));
  }

 private:
  const std::shared_ptr<S3Client> client_;
  const std::string url_;
};

// An object is durable once it is uploaded, so there is no directory to sync.
class NoDirectory final : public rocksdb::FSDirectory {
 public:
  IOStatus Fsync(const IOOptions&, IODebugContext*) override { return IOStatus::OK(); }
};

class S3FileSystem final : public rocksdb::FileSystemWrapper {
 public:
  explicit S3FileSystem(std::shared_ptr<S3Client> client)
      : FileSystemWrapper(Default()), client_(std::move(client)) {}

  const char* Name() const override { return "S3"; }

  IOStatus NewWritableFile(const std::string& url, const FileOptions&,
                           std::unique_ptr<rocksdb::FSWritableFile>* file,
                           IODebugContext*) override {
    *file = std::make_unique<Upload>(client_, url);
    return IOStatus::OK();
  }
  IOStatus NewRandomAccessFile(const std::string& url, const FileOptions&,
                               std::unique_ptr<rocksdb::FSRandomAccessFile>* file,
                               IODebugContext*) override {
    *file = std::make_unique<Download>(client_, url);
    return IOStatus::OK();
  }
  IOStatus NewDirectory(const std::string&, const IOOptions&,
                        std::unique_ptr<rocksdb::FSDirectory>* directory,
                        IODebugContext*) override {
    *directory = std::make_unique<NoDirectory>();
    return IOStatus::OK();
  }
  IOStatus GetFileSize(const std::string& url, const IOOptions&, uint64_t* size,
                       IODebugContext*) override {
    const StatusOr<std::optional<uint64_t>> found = client_->SizeOf(url);
    if (!found.ok()) return ToRocksDb(found.status());
    *size = found->value_or(0);
    return found->has_value() ? IOStatus::OK() : IOStatus::NotFound(url);
  }
  IOStatus FileExists(const std::string& url, const IOOptions& options,
                      IODebugContext* debug) override {
    uint64_t size = 0;
    return GetFileSize(url, options, &size, debug);
  }
  IOStatus DeleteFile(const std::string& url, const IOOptions&, IODebugContext*) override {
    return ToRocksDb(client_->Delete(url));
  }

 private:
  const std::shared_ptr<S3Client> client_;
};

}  // namespace

Files FilesInS3(std::shared_ptr<S3Client> client) {
  return Files(std::make_shared<S3FileSystem>(std::move(client)), kS3Transfers);
}

}  // namespace sparsekv
