// Servers share a save's directory over NFS, whose clients remember that a path was not found.
#include <rocksdb/file_system.h>

#include <set>

#include "engine/save/draft_save.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

// One machine's view. A path that was absent stays so until its parent is opened.
class CachingDisk : public rocksdb::FileSystemWrapper {
 public:
  CachingDisk() : FileSystemWrapper(rocksdb::FileSystem::Default()) {}
  const char* Name() const override { return "CachingDisk"; }

  rocksdb::IOStatus FileExists(const std::string& path, const rocksdb::IOOptions& options,
                               rocksdb::IODebugContext* debug) override {
    return Finds(path) ? target()->FileExists(path, options, debug) : rocksdb::IOStatus::NotFound();
  }

  rocksdb::IOStatus GetChildren(const std::string& path, const rocksdb::IOOptions& options,
                                std::vector<std::string>* names,
                                rocksdb::IODebugContext* debug) override {
    if (!Finds(path)) return rocksdb::IOStatus::NotFound();
    std::erase_if(absent_, [&](const Path& each) { return each.parent_path() == path; });
    return target()->GetChildren(path, options, names, debug);
  }

 private:
  bool Finds(const Path& path) {
    Path so_far;
    for (const Path& name : path) {
      so_far /= name;
      if (!exists(so_far)) absent_.insert(so_far);
      if (absent_.contains(so_far)) return false;
    }
    return true;
  }

  std::set<Path> absent_;
};

class NetworkDisk : public testing::Test {
 protected:
  // The other server looks for the directory before server 0 has created it.
  NetworkDisk() { EXPECT_FALSE(Must(others_files_.Exists(path_))); }

  TempDir dir_;
  const std::string path_ = dir_ / "new/save";
  const Files others_files_{std::make_shared<CachingDisk>()};
  const SaveDirectory first_ = Must(SaveDirectory::Resolve(Files(), std::nullopt, path_));
  const SaveDirectory other_ = Must(SaveDirectory::Resolve(others_files_, std::nullopt, path_));
};

TEST_F(NetworkDisk, AServerFindsTheDraftInANewDirectory) {
  const auto draft = Must(DraftSave::Begin(first_, 1));
  ASSERT_FALSE(Must(others_files_.Exists(path_)));
  EXPECT_EQ(other_.CheckDraftIsHere(1), OkStatus());
  EXPECT_ERROR(other_.CheckDraftIsHere(2), kFailedPrecondition, "do not share");
}

TEST_F(NetworkDisk, AServerFindsASaveThatItOnceMissed) {
  Must(Must(DraftSave::Begin(first_, 1))->Commit({}));
  ASSERT_FALSE(Must(others_files_.Exists(path_)));
  EXPECT_EQ(other_.Read().status(), OkStatus());
}

}  // namespace
}  // namespace sparsekv
