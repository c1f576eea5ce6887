// Flipped bytes, truncations and newer versions, in every kind of stored file.
#include <nlohmann/json.hpp>

#include "engine/engine.h"
#include "engine/log/log_format.h"
#include "engine/state/stopped_store.h"
#include "tests/support/faulty_disk.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

// Makes the files to damage: a save with an increment, and the data directory of a crashed store
// that has spilled rows, a recovery point and a log.
class Damage : public testing::Test {
 protected:
  Damage() {
    const TempDir dir;
    FaultyDisk disk(dir.path());
    const auto store = Must(
        Engine::Open({dir / "data", 64 * kMiB}, {.files = disk.files(), .max_resident_rows = 100}));
    const SparseVariable emb = Must(store->CreateSparse("emb", {.dim = 4, .optimizer = Adam{}}));
    const auto change = [&](Key first) {
      Must(emb.Push(KeyRange(first, 300), RandomFloats(random_, 1200)));
      Must(emb.Erase(KeyRange(first, 10, 9)));
    };
    for (const Key first : {0, 200}) {
      change(first);
      Must(store->SaveAll(dir / "save", {.incremental = true, .attachment = "attached"}));
    }
    saved_ = Image(*store);
    Must(store->MakeRecoveryPoint());
    change(100);
    synced_ = Image(*store);
    const std::string recorded =
        fmt::format("\"position\": {},", Must(store->LatestReceipt()).position);
    EXPECT_TRUE(Eventually([&] {
      return ReadFile(dir / "data/log/synced.json").find(recorded) != std::string::npos;
    }));
    files_ = disk.AfterProcessCrash();

    disk.Intercept([](const FaultyDisk::Call& call) {
      return call.path.stem() == "synced" ? FaultyDisk::Fault::kIoError : FaultyDisk::Fault::kNone;
    });
    Must(emb.Push(Keys{1}, Floats(4, 1)));
    with_tail_ = disk.AfterProcessCrash();
  }

  static StatusOr<StoreImage> Open(const Path& directory) {
    if (directory.filename() == "save") return TryImageOfSave(directory);
    ASSIGN_OR_RETURN(const auto store, Engine::Open({directory, 64 * kMiB}, {UnsyncedFiles()}));
    return TryImage(*store);
  }

  static Status FirstProblem(const Path& directory) {
    ASSIGN_OR_RETURN(const Verification result, Verify(Files(), directory, [](uint64_t) {}));
    return result.problems.empty() ? OkStatus() : result.problems[0];
  }

  // Replaces `file` with `contents`, or deletes it, and expects errors that name the file.
  void ExpectReported(const Path& file, const std::optional<std::string>& contents) {
    const TempDir dir;
    DiskImage image = files_;
    image[file] = contents;
    if (!contents) image.erase(file);
    WriteImage(image, dir.path());
    const Path directory = dir.path() / *file.begin();
    EXPECT_THAT(FirstProblem(directory).ToString(), testing::HasSubstr(file.filename()));
    // Only an .sst file has bytes that may never be read, so only there can damage be harmless.
    const StatusOr<StoreImage> opened = Open(directory);
    if (opened.ok() && file.extension() == ".sst") {
      EXPECT_EQ(*opened, synced_);
    } else {
      EXPECT_THAT(opened.status().ToString(), testing::HasSubstr(file.filename()));
    }
  }

  Path Segment() const { return files_.lower_bound("data/log/0")->first; }

  std::mt19937_64 random_{Seed()};
  DiskImage files_;
  DiskImage with_tail_;  // With one more write, past the last recorded sync.
  StoreImage saved_;
  StoreImage synced_;
};

TEST_F(Damage, NoneIsReportedWhereThereIsNone) {
  const TempDir dir;
  WriteImage(files_, dir.path());
  EXPECT_EQ(FirstProblem(dir / "save"), OkStatus());
  EXPECT_EQ(FirstProblem(dir / "data"), OkStatus());
  EXPECT_EQ(Must(Summarize(Files(), dir / "data")).log_records, 2);
  EXPECT_EQ(Must(Open(dir / "save")), saved_);
  EXPECT_EQ(Must(Open(dir / "data")), synced_);
}

TEST_F(Damage, InAnyFileIsReportedWithItsName) {
  size_t files = 0;
  for (const auto& [file, contents] : files_) {
    if (!contents || contents->empty() || file.native().starts_with("data/live/")) continue;
    ++files;
    SCOPED_TRACE(file);
    ExpectReported(file, std::nullopt);
    for (size_t round = 0; round < Rounds(6, 150); ++round) {
      const size_t offset = round == 0   ? 0
                            : round == 1 ? contents->size() - 1
                                         : random_() % contents->size();
      SCOPED_TRACE(offset);
      std::string flipped = *contents;
      flipped[offset] = static_cast<char>(flipped[offset] ^ 1 << random_() % 8);
      ExpectReported(file, flipped);
      ExpectReported(file, contents->substr(0, offset));
    }
  }
  EXPECT_GE(files, 14);
  fmt::print("damaged {} files\n", files);
}

// RocksDB itself names its MANIFEST when it cannot parse the end of a table file.
TEST_F(Damage, InTheFooterOfATableFileIsReportedWithItsName) {
  size_t files = 0;
  for (const auto& [file, contents] : files_) {
    if (file.extension() != ".sst" || file.native().starts_with("data/live/")) continue;
    ++files;
    std::string flipped = contents.value_or("");
    flipped.at(flipped.size() - 9) ^= 8;  // The format version, before the 8-byte magic number.
    ExpectReported(file, flipped);
  }
  EXPECT_GE(files, 1);
}

TEST_F(Damage, PastTheLastRecordedSyncDropsOnlyThatTail) {
  const std::string whole = with_tail_.at(Segment()).value_or("");
  const size_t synced_bytes = files_.at(Segment()).value_or("").size();
  ASSERT_GT(whole.size(), synced_bytes);
  for (size_t offset = synced_bytes; offset < whole.size(); offset += Rounds(7, 1)) {
    std::string flipped = whole;
    flipped[offset] ^= 1;
    for (const std::string& contents : {flipped, whole.substr(0, offset)}) {
      const TempDir dir;
      with_tail_[Segment()] = contents;
      WriteImage(with_tail_, dir.path());
      ASSERT_EQ(Must(Open(dir / "data")), synced_);
    }
  }
}

TEST_F(Damage, NewerVersionsAreRefused) {
  const auto expect_refused = [&](const DiskImage& image, const Path& file) {
    const TempDir dir;
    WriteImage(image, dir.path());
    EXPECT_ERROR(Open(dir.path() / *file.begin()), kFailedPrecondition, file.filename().native(),
                 "version 9", "newer sparsekv");
  };
  const auto replace = [](std::string text, std::string_view from, std::string_view to) {
    return text.replace(text.rfind(from), from.size(), to);
  };
  for (const char* file : {"save/manifest.json", "data/recovery.json", "data/log/synced.json"}) {
    DiskImage image = files_;
    image[file] = replace(image[file].value_or(""), "\"version\": 2", "\"version\": 9");
    expect_refused(image, file);
  }

  DiskImage image = files_;
  const std::string segment = image[Segment()].value_or("");
  auto header = LoadUnaligned<SegmentHeader>(segment.data());
  header.version = 9;
  header.checksum = header.Expected();
  image[Segment()] = std::string(AsText(BytesOf(header))) + segment.substr(sizeof header);
  expect_refused(image, Segment());

  const TempDir dir;
  WriteImage(files_, dir.path());
  Manifest manifest = Must(ReadManifest(Files(), dir / "save/manifest.json"));
  StoredFile& part = manifest.variables.at("emb").layers[0].parts[0].file;
  const Path path = Path("save") / part.name;
  const std::string newer = replace(ReadFile(dir / path), R"("version":"1")", R"("version":"9")");
  part.checksum = HashBytes(AsBytes(newer));
  image[path] = newer;
  image["save/manifest.json"] = SealManifest(manifest);
  expect_refused(image, path);
}

TEST_F(Damage, AManifestCannotNameAFileElsewhere) {
  const TempDir dir;
  WriteImage(files_, dir.path());
  Manifest manifest = Must(ReadManifest(Files(), dir / "save/manifest.json"));
  manifest.attachment = {"../data/recovery.json"};
  WriteFile(dir / "save/manifest.json", SealManifest(manifest));
  EXPECT_ERROR(Open(dir / "save"), kDataLoss, "manifest.json", "not a plain file name");
}

}  // namespace
}  // namespace sparsekv
