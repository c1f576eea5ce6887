// Saves and loads: full, incremental, cancelled, and across different numbers of servers.
#include <nlohmann/json.hpp>

#include "engine/save/manifest.h"
#include "engine/state/stopped_store.h"
#include "tests/support/deployment.h"

namespace sparsekv {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Saves = StoreTest;
ON_EVERY_TOPOLOGY(Saves);

Manifest ManifestOf(const Path& save) { return Must(ReadManifest(Files(), save / kManifestFile)); }

void ExpectNoStrayFiles(const Path& save) {
  std::vector<std::string> expected{std::string(kManifestFile)};
  for (const StoredFile& file : ManifestOf(save).Contents()) expected.push_back(file.name);
  EXPECT_THAT(Must(Files().List(save)), testing::UnorderedElementsAreArray(expected));
}

void TrainAdam(Store& store, uint64_t first_step, uint64_t steps) {
  const SparseVariable emb = Must(store.CreateSparse("emb", {.dim = 5, .optimizer = Adam{0.1}}));
  const DenseVariable dense = Must(store.CreateDense("w", {3, 1000}, Floats(3000, 1), Adam{0.1}));
  for (uint64_t step = first_step; step < first_step + steps; ++step) {
    std::mt19937_64 random(step);
    // Every other step pushes one key, so that most servers get no keys in it.
    const size_t count = step % 2 == 0 ? 1 : 300;
    Must(emb.Push(KeyRange(random() % 100, count), RandomFloats(random, 5 * count)));
    Must(dense.Push(RandomFloats(random, 3000)));
  }
}

TEST_P(Saves, TrainingGoesOnBitForBit) {
  const auto undisturbed = Must(LargeScaleKV::Open({}));
  TrainAdam(*undisturbed, 0, 10);
  TrainAdam(store(), 0, 5);
  Must(store().SaveAll(save_));
  Deployment resumed({.name = "Resumed", .servers = 2}, dir_.path());
  Must(resumed.store().LoadAll(save_));
  TrainAdam(resumed.store(), 5, 5);
  EXPECT_EQ(Image(resumed.store()), Image(*undisturbed));
}

TEST_P(Saves, EveryRowComesBack) {
  const Keys keys = KeyRange(0, 100'003);
  Floats rows;
  for (const Key key : keys)
    rows.insert(rows.end(), {static_cast<float>(key), static_cast<float>(key) + 0.5F,
                             -static_cast<float>(key)});
  const SparseVariable emb = Create("emb", PlainSgd(3));
  Must(emb.Assign(keys, rows));
  EXPECT_EQ(Must(store().Save("emb", save_)).rows_written, keys.size());
  Must(emb.Push(KeyRange(100'000, 10), Floats(30, 1)));
  Must(store().Load("emb", save_));
  EXPECT_EQ(Must(emb.Size()), keys.size());
  EXPECT_TRUE(Pull(store(), "emb", keys) == rows);
}

TEST_P(Saves, AWrongPathOrNameListsWhatIsThere) {
  Must(Create("emb", PlainSgd(1)).Push(Keys{1}, Floats{1}));
  Must(store().SaveAll(save_));
  const StoreImage before = Image(store());
  EXPECT_ERROR(store().Load("emb", dir_ / "svae"), kInternal, "no save at", "svae",
               "holds:", "save");
  EXPECT_ERROR(store().Load("other", save_), kNotFound, "no variable \"other\"", "it has: \"emb\"");
  EXPECT_ERROR(store().Save("other", dir_ / "unmade"), kNotFound, "\"other\"");
  EXPECT_FALSE(std::filesystem::exists(dir_ / "unmade"));
  EXPECT_EQ(Image(store()), before);
}

TEST_P(Saves, IncrementsCarryChangesAndErasures) {
  const SparseVariable emb = Create("emb", PlainSgd(1));
  const SaveOptions incremental{.incremental = true};
  Must(emb.Assign(Keys{1, 2}, Floats{10, 20}));
  EXPECT_THAT(Must(store().Save("emb", save_, incremental)).fallbacks,
              ElementsAre(HasSubstr("had no save of it")));
  Must(emb.Add(Keys{1}, Floats{1}));
  Must(emb.Erase(Keys{2}));
  EXPECT_EQ(Must(store().Save("emb", save_, incremental)).rows_written, 1);
  Must(emb.Assign(Keys{3}, Floats{30}));
  const SaveResult last = Must(store().Save("emb", save_, incremental));
  EXPECT_EQ(last.rows_written, 1);
  EXPECT_TRUE(last.fallbacks.empty());
  Must(store().Load("emb", save_));
  const StoreImage loaded = Image(store());
  EXPECT_EQ(loaded.at("emb").rows, (Rows{{1, AsRow(Floats{11})}, {3, AsRow(Floats{30})}}));

  const std::string lost = ManifestOf(save_).variables.at("emb").layers.at(1).parts.at(0).file.name;
  std::filesystem::remove(Path(save_) / lost);
  EXPECT_ERROR(store().Load("emb", save_), kDataLoss, lost, "missing");
  EXPECT_EQ(Image(store()), loaded);
}

TEST_P(Saves, AnIncrementFallsBackWhenUnsureOfItsBase) {
  const SparseVariable emb = Create("emb", PlainSgd(1));
  const auto save = [&] {
    Must(emb.Push(KeyRange(0, 3), Floats(3, 1)));
    const SaveResult result = Must(store().SaveAll(save_, {.incremental = true}));
    EXPECT_EQ(ImageOfSave(save_), Image(store()));
    ExpectNoStrayFiles(save_);
    return result.fallbacks;
  };
  save();
  for (int layers = 1; layers < 16; ++layers) ASSERT_THAT(save(), ElementsAre());
  EXPECT_THAT(save(), ElementsAre(HasSubstr("already had 16 layers")));

  const auto stranger = Must(LargeScaleKV::Open({}));
  Must(Must(stranger->CreateSparse("emb", PlainSgd(1))).Push(Keys{77}, Floats{1}));
  Must(stranger->SaveAll(save_));
  EXPECT_THAT(save(), ElementsAre(HasSubstr("last save is not one of those")));
}

TEST_P(Saves, OneVariableKeepsTheOthersAndAllReplaceThem) {
  Must(Create("a", PlainSgd(1)).Push(Keys{1}, Floats{1}));
  Must(Create("b", PlainSgd(1)).Push(Keys{2}, Floats{1}));
  const std::string attachment("dense\0half\xff", 11);
  Must(store().SaveAll(save_, {.attachment = attachment}));
  Must(store().Save("a", save_));
  const StoreImage both = Image(store());
  Must(store().Drop("b"));
  EXPECT_EQ(Must(store().LoadAll(save_)), attachment);
  EXPECT_EQ(Image(store()), both);
  Must(store().Drop("b"));
  Must(store().SaveAll(save_));
  EXPECT_EQ(Must(store().LoadAll(save_)), std::nullopt);
  EXPECT_EQ(ImageOfSave(save_).size(), 1);
  ExpectNoStrayFiles(save_);
}

TEST_P(Saves, LoadingAllIsAllOrNothing) {
  TrainAdam(store(), 0, 4);
  Must(store().SaveAll(save_));
  TrainAdam(store(), 4, 2);
  const StoreImage before = Image(store());
  const std::string last = ManifestOf(save_).Contents().back().name;
  WriteFile(Path(save_) / last, "short");
  EXPECT_ERROR(store().LoadAll(save_), kDataLoss, last);
  EXPECT_EQ(Image(store()), before);
}

TEST_P(Saves, StartingFixesTheInstant) {
  TrainAdam(store(), 0, 4);
  const StoreImage instant = Image(store());
  Store::PendingSave pending = Must(store().StartSave(std::nullopt, save_, {}));
  TrainAdam(store(), 4, 4);
  Must(store().Drop("w"));
  Must(store().Close());
  EXPECT_EQ(ImageOfSave(save_), instant);
  Must(pending.get());
}

TEST_P(Saves, CancellingLeavesTheOldSave) {
  TrainAdam(store(), 0, 2);
  Must(store().SaveAll(save_));
  const StoreImage saved = Image(store());
  TrainAdam(store(), 2, 2);
  const StoreImage trained = Image(store());
  const auto before_any_row = [](uint64_t rows) { return rows == 0; };
  EXPECT_ERROR(store().SaveAll(save_, {.progress = before_any_row}), kCancelled, "cancelled");
  EXPECT_ERROR(store().LoadAll(save_, {.progress = before_any_row}), kCancelled, "cancelled");
  EXPECT_EQ(ImageOfSave(save_), saved);
  EXPECT_EQ(Image(store()), trained);
  ExpectNoStrayFiles(save_);
}

TEST_P(Saves, WarmStarts) {
  TrainAdam(store(), 0, 4);
  Must(store().SaveAll(save_));
  const VariableSpec spec{5, Adagrad{.initial_accumulator_value = 0.5}, Constant{0}};
  Create("tuned", spec);
  Must(store().Load("tuned", save_, {.source = "emb", .weights_only = true}));
  Must(store().Load("w2", save_, {.source = "w"}));
  StoreImage image = Image(store());
  EXPECT_EQ(image["tuned"].spec, spec);
  EXPECT_EQ(image["tuned"].steps, 0);
  for (const auto& [key, row] : image["emb"].rows)
    EXPECT_EQ(image["tuned"].rows[key], row.substr(0, 20) + AsRow(Floats(5, 0.5)));
  Floats original(3000);
  Floats renamed(3000);
  Must(Must(store().Dense("w")).Pull(original));
  Must(Must(store().Dense("w2")).Pull(renamed));
  EXPECT_EQ(renamed, original);

  Create("narrow", PlainSgd(2));
  EXPECT_ERROR(store().Load("narrow", save_, {.source = "emb", .weights_only = true}),
               kInvalidArgument, "\"dim\":5", "\"dim\":2");
}

TEST_P(Saves, NeverDeleteOtherPeoplesFiles) {
  TrainAdam(store(), 0, 2);
  Must(store().SaveAll(save_));
  const std::string part = ManifestOf(save_).Contents().at(0).name;
  const std::vector<std::string> theirs{"notes.txt", "part-00000.safetensors", part + ".bak",
                                        "part-0123456789abcdef-mine.safetensors"};
  for (const std::string& name : theirs) WriteFile(Path(save_) / name, "mine");
  Must(store().SaveAll(save_));
  EXPECT_FALSE(std::filesystem::exists(Path(save_) / part));
  for (const std::string& name : theirs) EXPECT_EQ(ReadFile(Path(save_) / name), "mine");

  WriteFile(Path(save_) / kManifestFile, R"({"name": "a web app"})");
  EXPECT_ERROR(store().SaveAll(save_), kDataLoss, "will not save over", "manifest.json");
  EXPECT_EQ(ReadFile(Path(save_) / kManifestFile), R"({"name": "a web app"})");
}

TEST_P(Saves, SeveralAtOnceAllLand) {
  for (int i = 0; i < 4; ++i)
    Must(Create(std::to_string(i), PlainSgd(1)).Push(KeyRange(0, 200), Floats(200, 1)));
  InThreads(4, [&](size_t i) { Must(store().Save(std::to_string(i), save_)); });
  EXPECT_EQ(ImageOfSave(save_), Image(store()));
  ExpectNoStrayFiles(save_);
}

TEST_P(Saves, AnErasedKeyIsCountedOnceAndStaysGone) {
  const SparseVariable emb = Create("emb", PlainSgd(1));
  const auto crowd_out = [&] {
    for (int i = 0; i < 30; ++i) Must(emb.Push(KeyRange(100, 500), Floats(500, 1)));
    return Must(emb.Size()) - 500;
  };
  Must(emb.Push(Keys{7}, Floats{1}));
  EXPECT_EQ(crowd_out(), 1);
  EXPECT_THAT(Pull(store(), "emb", {7}), Each(-1));
  Must(emb.Push(Keys{7}, Floats{1}));
  EXPECT_EQ(crowd_out(), 1);
  Must(emb.Erase(Keys{7, 7}));
  EXPECT_EQ(Must(emb.Size()), 500);
  deployment_.Restart();
  EXPECT_FALSE(Image(store())["emb"].rows.contains(7));
}

TEST(Resharding, AnySaveLoadsOnAnyNumberOfServers) {
  const TempDir dir;
  Deployment three({.servers = 3, .resident_rows = 50}, dir.path());
  TrainAdam(three.store(), 0, 6);
  Must(three.store().SaveAll("save"));
  const StoreImage expected = Image(three.store());
  for (const size_t servers : {1, 5, 2}) {
    Deployment other({.servers = servers, .resident_rows = 10 * servers}, dir.path());
    Must(other.store().LoadAll("save"));
    EXPECT_EQ(Image(other.store()), expected);
    if (servers != 2) continue;
    Must(Must(other.store().Sparse("emb")).Erase(KeyRange(0, 200)));
    Must(other.store().SaveAll("save", {.incremental = true}));
    EXPECT_EQ(ImageOfSave(dir / "save"), Image(other.store()));
    ExpectNoStrayFiles(dir / "save");
  }
}

TEST(Resharding, ASaveLargerThanMemoryLoadsWithItsIncrements) {
  const TempDir dir;
  const auto large = Must(LargeScaleKV::Open({}));
  std::mt19937_64 random(1);
  const SparseVariable emb = Must(large->CreateSparse("emb", {.dim = 64, .optimizer = Adam{}}));
  Must(emb.Push(KeyRange(0, 50'000), RandomFloats(random, size_t{64} * 50'000)));
  Must(large->SaveAll(dir / "save"));
  Must(emb.Erase(KeyRange(0, 1000, 7)));
  Must(emb.Push(KeyRange(0, 1000, 70), RandomFloats(random, 64'000)));
  Must(large->SaveAll(dir / "save", {.incremental = true}));

  const LargeScaleKV::Options small{.dir = dir / "data", .memory_bytes = 16 * kMiB};
  Must(Must(LargeScaleKV::Open(small))->LoadAll(dir / "save"));
  EXPECT_EQ(Image(*Must(LargeScaleKV::Open(small))), Image(*large));
  EXPECT_ERROR(Must(LargeScaleKV::Open({.memory_bytes = 16 * kMiB}))->LoadAll(dir / "save"),
               kResourceExhausted, "is full");
}

TEST(Increments, TooManyErasuresMakeAFullSave) {
  const TempDir dir;
  const auto store = Must(LargeScaleKV::Open({.memory_bytes = 64 * kMiB}));
  const SparseVariable emb = Must(store->CreateSparse("emb", PlainSgd(1)));
  Must(emb.Assign(KeyRange(0, 300'000), Floats(300'000, 1)));
  Must(store->SaveAll(dir / "save"));
  Must(emb.Erase(KeyRange(0, 299'000)));
  EXPECT_THAT(Must(store->SaveAll(dir / "save", {.incremental = true})).fallbacks,
              ElementsAre(HasSubstr("too many keys were erased")));
  EXPECT_EQ(ImageOfSave(dir / "save"), Image(*store));
}

// Reads a part by the safetensors specification alone.
TEST(PartFiles, AreSafetensors) {
  const TempDir dir;
  const auto store = Must(LargeScaleKV::Open({}));
  Must(Must(store->CreateSparse("emb", {2, RowwiseAdagrad{.lr = 1}, Constant{0}}))
           .Push(Keys{Key(-5)}, Floats{2, -2}));
  Must(store->SaveAll(dir.path()));
  const std::string file = ReadFile(dir / ManifestOf(dir.path()).Contents().at(0).name);
  const auto header_bytes = LoadUnaligned<uint64_t>(file.data());
  EXPECT_EQ(Json::parse(file.substr(8, header_bytes)), Json::parse(R"({
      "__metadata__": {"format": "sparsekv-part", "version": "1"},
      "keys": {"dtype": "I64", "shape": [1], "data_offsets": [0, 8]},
      "weights": {"dtype": "F32", "shape": [1, 2], "data_offsets": [8, 16]},
      "sum": {"dtype": "F32", "shape": [1, 1], "data_offsets": [16, 20]}})"));
  EXPECT_EQ(file.substr(8 + header_bytes),
            std::string(AsText(BytesOf(int64_t{-5}))) + AsRow(Floats{-1, 1, 4}));
}

TEST(Saving, RemovesThePartsThatAKilledServerLeft) {
  const TempDir dir;
  const auto store = Must(LargeScaleKV::Open({}));
  Must(Must(store->CreateSparse("emb", PlainSgd(1))).Push(Keys{1}, Floats{1}));
  Must(store->SaveAll(dir.path()));
  const std::string stray = dir / "part-00000000000000ab-1-00000.safetensors";
  const std::string users = dir / "part-of-my-notes.safetensors";
  for (const std::string& file : {stray, users}) WriteFile(file, "rows");
  Must(store->SaveAll(dir.path(), {.incremental = true}));
  EXPECT_FALSE(std::filesystem::exists(stray));
  EXPECT_TRUE(std::filesystem::exists(users));
  EXPECT_EQ(ImageOfSave(dir.path()), Image(*store));
}

TEST(Loading, AnotherShapeFailsTheCallsOfAnOldHandle) {
  const TempDir dir;
  const auto store = Must(LargeScaleKV::Open({}));
  Must(store->CreateDense("w", {2000}, Floats(2000, 1), SGD{}));
  Must(store->SaveAll(dir.path()));
  Must(store->Drop("w"));
  // Both shapes have the same two blocks.
  Floats value(1500);
  const DenseVariable old = Must(store->CreateDense("w", {1500}, value, SGD{}));
  Must(store->LoadAll(dir.path()));
  EXPECT_ERROR(old.Pull(value), kInvalidArgument, "\"w\"", "shape has changed");
  EXPECT_ERROR(old.Assign(value), kInvalidArgument, "\"w\"", "shape has changed");
}

}  // namespace
}  // namespace sparsekv
