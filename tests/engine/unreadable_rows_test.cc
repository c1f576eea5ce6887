// Damages each RocksDB file, or fails its reads, while saves, scans, configures and shrinks read
// the whole table. None may silently miss rows.
#include <fstream>

#include "engine/engine.h"
#include "engine/save/variable_snapshot.h"
#include "engine/variable/bulk_rows.h"
#include "tests/support/faulty_disk.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

constexpr uint32_t kDim = 256;
constexpr size_t kRows = 13'000;  // A little more than the budget holds.
constexpr size_t kSmallRows = 130;

enum class Fault : uint8_t { kFlippedBit, kReadError };

void FlipBit(const Path& path, uint64_t offset) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(static_cast<std::streamoff>(offset)).get();
  ASSERT_TRUE(file.seekp(static_cast<std::streamoff>(offset)).put(static_cast<char>(byte ^ 1)));
}

class UnreadableRows : public testing::TestWithParam<Fault> {
 protected:
  // A load that does not fit in memory gives RocksDB many files in one level.
  UnreadableRows() {
    const auto store = Open(dir_ / "sound", UnsyncedFiles());
    const SparseVariable emb = Must(store->CreateSparse("emb", PlainSgd(kDim)));
    Must(emb.Assign(KeyRange(kSmallRows, kRows - kSmallRows),
                    Floats((kRows - kSmallRows) * kDim, 1)));
    Must(emb.Assign(KeyRange(0, kSmallRows), Floats(kSmallRows * kDim, 0)));
    // Twice, because the second save reads its rows from disk, and so writes them in sorted order.
    for (int pass = 0; pass < 2; ++pass) {
      Must(store->SaveAll(dir_ / "first"));
      Must(store->LoadAll(dir_ / "first"));
    }
    Must(store->Close());
  }

  static std::unique_ptr<Engine> Open(const std::string& data, const Files& files) {
    return Must(Engine::Open({data, 16 * kMiB, Durability::kNone}, {files}));
  }

  static Status Holds(uint64_t found, uint64_t expected) {
    EXPECT_EQ(found, expected) << "it reported success";
    return OkStatus();
  }

  static Status SaveHolds(const StatusOr<SaveResult>& result, const std::string& save) {
    RETURN_IF_ERROR(result.status());
    return Holds(ImageOfSave(save).at("emb").rows.size(), kRows);
  }

  // Each pass must end in an error, or have the whole result. Returns how many ended in an error.
  static size_t RunEveryPass(Engine& store, const TempDir& dir, std::string_view faulty_file) {
    const SparseVariable emb(store, "emb");
    const auto scan = [&]() -> Status {
      size_t rows = 0;
      RETURN_IF_ERROR(emb.Scan([&](auto keys, auto) { return rows += keys.size(), OkStatus(); }));
      return Holds(rows, kRows);
    };
    const auto configure = [&]() -> Status {
      RETURN_IF_ERROR(store.Configure("emb", {RowwiseAdagrad{}}));
      return Holds(Must(emb.Size()), kRows);
    };
    const auto shrink = [&]() -> Status {
      RETURN_IF_ERROR(emb.Shrink({.min_norm = 1}).status());
      return Holds(Must(emb.Size()), kRows - kSmallRows);
    };
    size_t errors = 0;
    for (const Status& outcome :
         {SaveHolds(store.SaveAll(dir / "save", {.incremental = true}), dir / "save"),
          SaveHolds(store.SaveAll(dir / "save"), dir / "save"),
          SaveHolds(store.SaveAll(dir / "export", {.weights_only = true}), dir / "export"), scan(),
          configure(), shrink()}) {
      if (outcome.ok()) continue;
      EXPECT_THAT(outcome.ToString(), testing::HasSubstr(std::string(faulty_file)));
      ++errors;
    }
    return errors;
  }

  TempDir dir_;
};

INSTANTIATE_TEST_SUITE_P(Damage, UnreadableRows,
                         testing::Values(Fault::kFlippedBit, Fault::kReadError),
                         [](const auto& info) {
                           return info.param == Fault::kFlippedBit ? "FlippedBit" : "ReadError";
                         });

TEST_P(UnreadableRows, GiveAnErrorOrTheWholeResult) {
  std::vector<Path> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(dir_ / "sound")) {
    if (entry.path().extension() == ".sst") files.push_back(entry.path().filename());
  }
  ASSERT_GT(files.size(), 10);
  std::mt19937_64 random(Seed());
  size_t errors = 0;
  for (size_t trial = 0; trial < files.size() * Rounds(1, 3); ++trial) {
    const Path& file = files[trial % files.size()];
    SCOPED_TRACE(file);
    const TempDir dir;
    std::filesystem::copy(dir_ / "sound", dir / "data", std::filesystem::copy_options::recursive);
    FaultyDisk disk(dir.path());
    const auto store = Open(dir / "data", disk.files());
    Must(store->SaveAll(dir / "save"));
    const std::string good_manifest = ReadFile(dir / "save/manifest.json");

    const Path path = dir.path() / "data/live" / file;
    if (!exists(path)) continue;  // It had only rows of the table that the load replaced.
    if (GetParam() == Fault::kFlippedBit) {
      // Try the first block of every file, since RocksDB is known to hide errors there.
      FlipBit(path, trial < files.size() ? 100 : random() % file_size(path));
    } else {
      disk.Intercept([&](const FaultyDisk::Call& call) {
        const bool fails = call.name == "read" && call.path.filename() == file;
        return fails ? FaultyDisk::Fault::kIoError : FaultyDisk::Fault::kNone;
      });
    }
    const size_t errors_here = RunEveryPass(*store, dir, file.native());
    if (errors_here == 6) {
      EXPECT_EQ(ReadFile(dir / "save/manifest.json"), good_manifest);
    }
    errors += errors_here;
    disk.Intercept([](const FaultyDisk::Call&) { return FaultyDisk::Fault::kNone; });
    if (HasFailure()) return;
  }
  EXPECT_GT(errors, 60);
  fmt::print("{} files; {} passes ended in an error\n", files.size(), errors);
}

// RocksDB reports no error for rows that are simply missing, so only counting them finds out.
TEST(MissingRows, FailEveryCopyOfTheTable) {
  const TempDir dir;
  auto tiers =
      Must(Tiers::Open({.memory_bytes = 16 * kMiB, .directory = dir / "rows", .files = Files()}));
  const VariablePtr variable = NewVariable(*tiers, "emb", PlainSgd(1), 0);
  Must(IngestRows(*variable->table, KeyRange(0, 10), [](size_t, std::byte* payload) {
    StoreUnaligned(payload, 1.0F);
    return RowKind::kFull;
  }));
  variable->table->SetKeyCount({.rows = 11});

  const auto progress = [](uint64_t) { return OkStatus(); };
  EXPECT_ERROR(BuildFromRows(*variable, {.dim = 1}, progress), kDataLoss, "emb", "10 of its 11");
  auto snapshot = Must(VariableSnapshot::Begin(*tiers, Snapshot::Use::kSave, progress));
  Must(snapshot.PauseEviction(progress));
  snapshot.Add(variable);
  snapshot.Cut();
  PartWriter writer(Files(), dir.path(), "part");
  EXPECT_ERROR(snapshot.Write(writer, 1, progress), kDataLoss, "emb", "10 of its 11");
}

}  // namespace
}  // namespace sparsekv
