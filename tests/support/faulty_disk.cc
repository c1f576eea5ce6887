#include "tests/support/faulty_disk.h"

#include <rocksdb/file_system.h>

#include "base/mutex.h"
#include "tests/support/process.h"

namespace sparsekv {
namespace {

using rocksdb::FileOptions;
using rocksdb::FSWritableFile;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;
using rocksdb::Slice;

// Recursive, because the callback of Intercept runs under the lock and may take an image.
class ABSL_LOCKABLE RecursiveMutex : public std::recursive_mutex {
 public:
  void AssumeHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}
};

// A file or directory, as it is and as it was last synced.
struct Node {
  using Entries = std::map<std::string, std::shared_ptr<Node>>;

  bool is_directory = false;
  std::string data;
  std::string synced_data;
  Entries entries;
  Entries synced_entries;
};

// Decides whether one unsynced change survives the crash.
using Survives = std::function<bool()>;

void Collect(const Node& directory, const Path& path, const Survives& survives, DiskImage& image) {
  Node::Entries entries = directory.synced_entries;
  std::erase_if(entries, [&](const auto& entry) {
    return !directory.entries.contains(entry.first) && survives();
  });
  for (const auto& [name, node] : directory.entries) {
    if (survives()) entries[name] = node;
  }
  for (const auto& [name, node] : entries) {
    if (node->is_directory) {
      image[path / name];
      Collect(*node, path / name, survives, image);
    } else if (survives()) {
      image[path / name] = node->data;
    } else if (node->data.starts_with(node->synced_data) && survives()) {
      image[path / name] = node->data.substr(0, (node->data.size() + node->synced_data.size()) / 2);
    } else {
      image[path / name] = node->synced_data;
    }
  }
}

}  // namespace

class FaultyDisk::System : public rocksdb::FileSystemWrapper {
 public:
  explicit System(Path root)
      : FileSystemWrapper(rocksdb::FileSystem::Default()), root_(std::move(root)) {}

  const char* Name() const override { return "FaultyDisk"; }

  IOStatus NewWritableFile(const std::string& path, const FileOptions& options,
                           std::unique_ptr<FSWritableFile>* file, IODebugContext* debug) override {
    return Do(
        "create", path, true, [&] { return target()->NewWritableFile(path, options, file, debug); },
        [&] { Wrap(path, *file)->data.clear(); });
  }
  IOStatus ReopenWritableFile(const std::string& path, const FileOptions& options,
                              std::unique_ptr<FSWritableFile>* file,
                              IODebugContext* debug) override {
    return Do(
        "reopen", path, false,
        [&] { return target()->ReopenWritableFile(path, options, file, debug); },
        [&] { Wrap(path, *file); });
  }
  IOStatus NewRandomAccessFile(const std::string& path, const FileOptions& options,
                               std::unique_ptr<rocksdb::FSRandomAccessFile>* file,
                               IODebugContext* debug) override {
    return Do(
        "open", path, false,
        [&] { return target()->NewRandomAccessFile(path, options, file, debug); },
        [&] { *file = std::make_unique<Reader>(*this, path, std::move(*file)); });
  }
  IOStatus NewSequentialFile(const std::string& path, const FileOptions& options,
                             std::unique_ptr<rocksdb::FSSequentialFile>* file,
                             IODebugContext* debug) override {
    return Do("open", path, false,
              [&] { return target()->NewSequentialFile(path, options, file, debug); });
  }
  IOStatus NewDirectory(const std::string& path, const IOOptions& options,
                        std::unique_ptr<rocksdb::FSDirectory>* directory,
                        IODebugContext* debug) override {
    return Do(
        "open", path, false, [&] { return target()->FileExists(path, options, debug); },
        [&] { *directory = std::make_unique<Directory>(*this, path); });
  }
  IOStatus FileExists(const std::string& path, const IOOptions& options,
                      IODebugContext* debug) override {
    return Do("stat", path, false, [&] { return target()->FileExists(path, options, debug); });
  }
  IOStatus GetFileSize(const std::string& path, const IOOptions& options, uint64_t* size,
                       IODebugContext* debug) override {
    return Do("stat", path, false,
              [&] { return target()->GetFileSize(path, options, size, debug); });
  }
  IOStatus GetChildren(const std::string& path, const IOOptions& options,
                       std::vector<std::string>* names, IODebugContext* debug) override {
    return Do("list", path, false,
              [&] { return target()->GetChildren(path, options, names, debug); });
  }
  IOStatus CreateDir(const std::string& path, const IOOptions& options,
                     IODebugContext* debug) override {
    return Do(
        "create directory", path, true, [&] { return target()->CreateDir(path, options, debug); },
        [&] { Slot(path)->is_directory = true; });
  }
  IOStatus CreateDirIfMissing(const std::string& path, const IOOptions& options,
                              IODebugContext* debug) override {
    return std::filesystem::is_directory(path) ? IOStatus::OK() : CreateDir(path, options, debug);
  }
  IOStatus DeleteFile(const std::string& path, const IOOptions& options,
                      IODebugContext* debug) override {
    return Do(
        "delete", path, false, [&] { return target()->DeleteFile(path, options, debug); },
        [&] { Unlink(path); });
  }
  IOStatus DeleteDir(const std::string& path, const IOOptions& options,
                     IODebugContext* debug) override {
    return Do(
        "delete", path, false, [&] { return target()->DeleteDir(path, options, debug); },
        [&] { Unlink(path); });
  }
  IOStatus RenameFile(const std::string& from, const std::string& to, const IOOptions& options,
                      IODebugContext* debug) override {
    return Do(
        "rename", to, false, [&] { return target()->RenameFile(from, to, options, debug); },
        [&] {
          Slot(to) = Slot(from);
          Unlink(from);
        });
  }
  IOStatus LinkFile(const std::string& from, const std::string& to, const IOOptions& options,
                    IODebugContext* debug) override {
    return Do(
        "link", to, true, [&] { return target()->LinkFile(from, to, options, debug); },
        [&] { Slot(to) = Slot(from); });
  }

  RecursiveMutex mutex;
  Node top ABSL_GUARDED_BY(mutex){.is_directory = true};
  std::function<Fault(const Call&)> decide ABSL_GUARDED_BY(mutex) = [](const Call&) {
    return Fault::kNone;
  };
  std::function<bool(const Call&)> skip_sync ABSL_GUARDED_BY(mutex) = [](const Call&) {
    return false;
  };

 private:
  using Recorder = absl::FunctionRef<void()>;

  class Writer : public rocksdb::FSWritableFileOwnerWrapper {
   public:
    Writer(System& system, std::string path, std::unique_ptr<FSWritableFile> file)
        : FSWritableFileOwnerWrapper(std::move(file)),
          system_(system),
          path_(std::move(path)),
          node_(system.Slot(path_)) {}

    IOStatus Append(const Slice& data, const IOOptions& options, IODebugContext* debug) override {
      // A failed append still writes half of the data, as a real disk might.
      const WriterLock lock(system_.mutex);
      IOStatus status = system_.Do("append", path_, true, IOStatus::OK);
      const Slice taken(data.data(), status.ok() ? data.size() : data.size() / 2);
      node_->data.append(taken.data(), taken.size());
      Must(FromRocksDb(target()->Append(taken, options, debug)));
      return status;
    }
    IOStatus Append(const Slice& data, const IOOptions& options,
                    const rocksdb::DataVerificationInfo& /*info*/, IODebugContext* debug) override {
      return Append(data, options, debug);
    }
    IOStatus Truncate(uint64_t size, const IOOptions& options, IODebugContext* debug) override {
      return system_.Do(
          "truncate", path_, false, [&] { return target()->Truncate(size, options, debug); },
          [&] { node_->data.resize(size); });
    }
    IOStatus Sync(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
      return system_.DoSync("sync", path_, [&] { node_->synced_data = node_->data; });
    }
    IOStatus Fsync(const IOOptions& options, IODebugContext* debug) override {
      return Sync(options, debug);
    }

   private:
    System& system_;
    std::string path_;
    std::shared_ptr<Node> node_;
  };

  class Reader : public rocksdb::FSRandomAccessFileOwnerWrapper {
   public:
    Reader(System& system, std::string path, std::unique_ptr<FSRandomAccessFile> file)
        : FSRandomAccessFileOwnerWrapper(std::move(file)),
          system_(system),
          path_(std::move(path)) {}

    IOStatus Read(uint64_t offset, size_t size, const IOOptions& options, Slice* result,
                  char* scratch, IODebugContext* debug) const override {
      return system_.Do("read", path_, false, [&] {
        return target()->Read(offset, size, options, result, scratch, debug);
      });
    }
    // As separate reads, so that each can fail.
    IOStatus MultiRead(rocksdb::FSReadRequest* requests, size_t count, const IOOptions& options,
                       IODebugContext* debug) override {
      // NOLINTNEXTLINE(bugprone-parent-virtual-call)
      return FSRandomAccessFile::MultiRead(requests, count, options, debug);
    }

   private:
    System& system_;
    std::string path_;
  };

  class Directory : public rocksdb::FSDirectory {
   public:
    Directory(System& system, std::string path) : system_(system), path_(std::move(path)) {}

    IOStatus Fsync(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
      return system_.DoSync("sync directory", path_, [&] {
        system_.Find(path_).synced_entries = system_.Find(path_).entries;
      });
    }
    IOStatus Close(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
      return IOStatus::OK();
    }

   private:
    System& system_;
    std::string path_;
  };

  Path Relative(const Path& path) const {
    return path.lexically_normal().lexically_relative(root_);
  }

  // Fails as `decide` says, or makes the real `call`. If that succeeds, `record` mirrors its
  // effect.
  IOStatus Do(
      std::string_view name, const std::string& path, bool takes_space,
      absl::FunctionRef<IOStatus()> call, Recorder record = [] {}) {
    const WriterLock lock(mutex);
    const Fault fault = decide({name, Relative(path), takes_space});
    if (fault == Fault::kNoSpace) return IOStatus::NoSpace(path, "No space left on device");
    if (fault == Fault::kIoError) return IOStatus::IOError(path, "Input/output error");
    IOStatus status = call();
    if (status.ok()) record();
    return status;
  }

  IOStatus DoSync(std::string_view name, const std::string& path, Recorder record) {
    return Do(name, path, false, IOStatus::OK, [&] {
      mutex.AssumeHeld();  // Do runs this callback under the lock.
      if (!skip_sync({name, Relative(path), false})) record();
    });
  }

  Node& Find(const Path& path) {
    mutex.AssumeHeld();  // Reached only from the callbacks that Do runs under the lock.
    Node* node = &top;
    for (const Path& name : Relative(path)) {
      if (name.empty() || name == ".") continue;
      std::shared_ptr<Node>& child = node->entries[name];
      if (!child) child = std::make_shared<Node>();
      node = child.get();
    }
    return *node;
  }
  std::shared_ptr<Node>& Slot(const Path& path) {
    Find(path);
    return Find(path.parent_path()).entries[path.filename()];
  }
  void Unlink(const Path& path) { Find(path.parent_path()).entries.erase(path.filename()); }
  Node* Wrap(const std::string& path, std::unique_ptr<FSWritableFile>& file) {
    file = std::make_unique<Writer>(*this, path, std::move(file));
    return &Find(path);
  }

  const Path root_;
};

FaultyDisk::FaultyDisk(Path root) : system_(std::make_shared<System>(std::move(root))) {}

Files FaultyDisk::files() const { return Files(system_); }

void FaultyDisk::Intercept(std::function<Fault(const Call&)> decide) {
  const WriterLock lock(system_->mutex);
  system_->decide = std::move(decide);
}

void FaultyDisk::SkipSyncs(std::function<bool(const Call&)> skip) {
  const WriterLock lock(system_->mutex);
  system_->skip_sync = std::move(skip);
}

DiskImage FaultyDisk::AfterProcessCrash() const {
  const WriterLock lock(system_->mutex);
  DiskImage image;
  Collect(system_->top, "", [] { return true; }, image);
  return image;
}

DiskImage FaultyDisk::AfterPowerLoss(std::mt19937_64* luck) const {
  const WriterLock lock(system_->mutex);
  DiskImage image;
  Collect(system_->top, "", [&] { return luck != nullptr && (*luck)() % 2 == 0; }, image);
  return image;
}

void WriteImage(const DiskImage& image, const Path& root) {
  for (const auto& [path, contents] : image) {
    if (contents) {
      WriteFile(root / path, *contents);
    } else {
      std::filesystem::create_directories(root / path);
    }
  }
}

Files UnsyncedFiles() { return FaultyDisk("/").files(); }

}  // namespace sparsekv
