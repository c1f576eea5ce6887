// One script of writes, recovery points, saves and loads, interrupted at every call to the disk.
#include <regex>
#include <set>

#include "engine/engine.h"
#include "tests/support/faulty_disk.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

using Fault = FaultyDisk::Fault;
using Call = FaultyDisk::Call;

struct ScriptAction {
  std::function<Status(Engine&, const std::string& save)> run;
  // Once this action returns, it and all earlier ones must survive power loss, if the store has at
  // least this durability.
  Durability durable_from = Durability::kSync;
  bool saves = false;
  bool atomic = true;
};

std::vector<ScriptAction> Script() {
  const auto push = [](Key first) {
    return ScriptAction{[first](Engine& store, const std::string&) {
      std::mt19937_64 random(first);
      return SparseVariable(store, "emb").Push(KeyRange(first, 60), RandomFloats(random, 120));
    }};
  };
  const auto push_counted = [](Key first) {
    return ScriptAction{[first](Engine& store, const std::string&) {
      std::mt19937_64 random(first);
      Keys keys(150);
      for (Key& key : keys) key = first + random() % 100;
      return SparseVariable(store, "counted").Push(keys, RandomFloats(random, 450));
    }};
  };
  const auto shrink = [](int64_t now) {
    return ScriptAction{
        .run = [now](Engine& store, auto&) { return store.Shrink("counted", {now}).status(); },
        .atomic = false};
  };
  const auto save = [](bool incremental) {
    return ScriptAction{[=](Engine& store, const std::string& path) {
                          return store.SaveAll(path, {incremental, "attached"}).status();
                        },
                        Durability::kSync, true};
  };
  const ScriptAction point{[](Engine& store, auto&) { return store.MakeRecoveryPoint(); },
                           Durability::kNone};
  const ScriptAction erase{
      [](Engine& store, auto&) { return SparseVariable(store, "emb").Erase(KeyRange(0, 40, 3)); }};
  return {
      {[](Engine& store, auto&) {
        return store.CreateSparse("emb", {.dim = 2, .optimizer = Adam{}}).status();
      }},
      push(0),
      push(50),
      point,
      push(100),
      save(false),
      erase,
      push(20),
      save(true),
      {[](Engine& store, auto&) {
        return store.CreateDense("w", {2}, Floats{1, 2}, SGD{}).status();
      }},
      push(70),
      {[](Engine& store, const std::string& path) { return store.Load("emb", path); },
       Durability::kLog},
      {[](Engine& store, auto&) {
        return store.CreateSparse("counted", EveryFeature(3)).status();
      }},
      push_counted(0),
      shrink(1),
      push(10),
      erase,
      push_counted(60),
      point,
      shrink(2),
      push_counted(30),
      push(90),
      save(false),
      {[](Engine& store, auto&) { return store.Configure("emb", {Adagrad{}}); }, Durability::kLog},
      {[](Engine& store, auto&) { return store.Drop("w"); }},
      push(30),
      {[](Engine& store, auto&) { return store.Close(); }, Durability::kNone}};
}

// What the store holds after 0, 1, 2, ... of the script's actions.
const std::vector<StoreImage>& States() {
  static const std::vector<StoreImage> states = [] {
    const TempDir dir;
    const auto store = Must(Engine::Open({}, {}));
    std::vector<StoreImage> images(1);
    for (const ScriptAction& action : Script()) {
      Must(action.run(*store, dir / "save"));
      images.push_back(TryImage(*store).value_or(images.back()));
    }
    return images;
  }();
  return states;
}

struct Crash {
  DiskImage disk;
  bool power_loss;
  size_t done;  // How many actions had finished. The next may have been under way.

  auto operator<=>(const Crash&) const = default;
};

Status CheckSave(const Crash& crash, const Path& save) {
  const std::vector<ScriptAction> script = Script();
  std::vector<StoreImage> allowed;
  bool required = false;
  for (size_t i = 0; i <= crash.done && i < script.size(); ++i) {
    if (!script[i].saves) continue;
    if (i < crash.done) allowed.clear();
    required |= i < crash.done;
    allowed.push_back(States()[i]);
  }
  if (!required && !std::filesystem::exists(save / "manifest.json")) return OkStatus();
  ASSIGN_OR_RETURN(const StoreImage saved, TryImageOfSave(save));
  return std::ranges::count(allowed, saved) != 0
             ? OkStatus()
             : DataLoss("the save is neither the old nor the new one");
}

Status CheckRecovery(const Crash& crash, Durability durability) {
  const TempDir dir;
  WriteImage(crash.disk, dir.path());
  RETURN_IF_ERROR(CheckSave(crash, dir.path() / "save"));
  ASSIGN_OR_RETURN(const auto store, Engine::Open({.dir = dir / "data", .memory_bytes = 64 * kMiB},
                                                  {UnsyncedFiles()}));
  // This finishes a shrink that was cut short.
  if (store->Spec("counted").ok()) RETURN_IF_ERROR(store->Shrink("counted", {.now = 0}).status());
  ASSIGN_OR_RETURN(const StoreImage image, TryImage(*store));

  const auto strength = [](Durability level) {
    return level == Durability::kNone ? 0 : level == Durability::kLog ? 1 : 2;
  };
  const Durability level =
      durability == Durability::kLog && !crash.power_loss ? Durability::kSync : durability;
  const std::vector<ScriptAction> script = Script();
  for (size_t actions = std::min(crash.done + 1, script.size());; --actions) {
    if (image == States()[actions]) return OkStatus();
    if (actions == 0 ||
        (actions <= crash.done && strength(level) >= strength(script[actions - 1].durable_from))) {
      return DataLoss(
          "after {} actions, the store came back in a state that its durability does not allow",
          crash.done);
    }
  }
}

// Runs the script until an action fails. `done` counts the finished actions, for the disk's
// interceptor to read.
class ScriptRun {
 public:
  explicit ScriptRun(Durability durability) : durability_(durability) {}

  Status Go() {
    ASSIGN_OR_RETURN(store,
                     Engine::Open({dir_ / "data", 64 * kMiB, durability_},
                                  {.files = disk.files(), .shards = 2, .max_resident_rows = 50}));
    for (const ScriptAction& action : Script()) {
      RETURN_IF_ERROR(action.run(*store, dir_ / "save"));
      ++done;
    }
    return OkStatus();
  }

 private:
  const Durability durability_;
  const TempDir dir_;

 public:
  FaultyDisk disk{dir_.path()};
  std::atomic<size_t> done = 0;
  std::unique_ptr<Engine> store;
};

std::set<Crash> CrashAtEveryCall(Durability durability,
                                 const std::function<bool(const Call&)>& skip_sync, uint64_t seed) {
  std::set<Crash> crashes;
  std::mt19937_64 luck(seed);
  ScriptRun run(durability);
  const auto crash = [&] {
    // Opening discards data/live, so crashes that differ only there count as one.
    for (Crash each :
         {Crash{run.disk.AfterPowerLoss(), true}, Crash{run.disk.AfterPowerLoss(&luck), true},
          Crash{run.disk.AfterProcessCrash(), false}}) {
      std::erase_if(each.disk, [](const auto& entry) {
        return entry.first.native().starts_with("data/live/");
      });
      each.done = run.done;
      crashes.insert(std::move(each));
    }
  };
  run.disk.SkipSyncs(skip_sync);
  run.disk.Intercept([&](const Call& call) {
    if (call.name != "read" && call.name != "stat" && !call.path.native().starts_with("data/live/"))
      crash();
    return Fault::kNone;
  });
  Must(run.Go());
  crash();
  return crashes;
}

std::string LevelName(const testing::TestParamInfo<Durability>& info) {
  return std::array{"Log", "Sync", "None"}[static_cast<size_t>(info.param)];
}

class DiskFaults : public testing::TestWithParam<Durability> {};

INSTANTIATE_TEST_SUITE_P(With, DiskFaults,
                         testing::Values(Durability::kSync, Durability::kLog, Durability::kNone),
                         LevelName);

TEST_P(DiskFaults, ACrashAtAnyCallLeavesAnAllowedState) {
  std::mt19937_64 random(Seed());
  size_t checked = 0;
  for (size_t round = 0; round < Rounds(1, 3); ++round) {
    for (const Crash& crash :
         CrashAtEveryCall(GetParam(), [](const Call&) { return false; }, random())) {
      if (random() % Rounds(4, 1) != 0) continue;
      ASSERT_EQ(CheckRecovery(crash, GetParam()), OkStatus())
          << "after " << crash.done << " actions, power loss " << crash.power_loss;
      ++checked;
    }
  }
  EXPECT_GT(checked, 50);
  fmt::print("reopened after {} crashes\n", checked);
}

TEST_P(DiskFaults, FailingAnyCallLeavesAnAllowedState) {
  std::mt19937_64 random(Seed());
  size_t failures = 0;
  size_t n = 0;
  for (bool reached = true; reached; n += 1 + random() % Rounds(60, 1)) {
    size_t calls = 0;
    std::string failed_call;
    const Fault fault = random() % 2 == 0 ? Fault::kIoError : Fault::kNoSpace;
    const bool lasting = random() % 2 == 0;
    ScriptRun run(GetParam());
    run.disk.Intercept([&](const Call& call) {
      if (calls == n) failed_call = fmt::format("{} {}", call.name, call.path.native());
      ++calls;
      return calls == n + 1 || (lasting && calls > n) ? fault : Fault::kNone;
    });
    const Status status = run.Go();
    run.disk.Intercept([](const Call&) { return Fault::kNone; });
    reached = calls > n;
    failures += status.ok() ? 0 : 1;
    SCOPED_TRACE(fmt::format("call {} ({}), lasting {}, after {} actions: {}", n, failed_call,
                             lasting, run.done.load(), status.ToString()));

    if (const auto live = run.store ? TryImage(*run.store) : status;
        !status.ok() && live.ok() && Script()[run.done].atomic) {
      const bool applied = MessageOf(status).find("was applied") != std::string_view::npos;
      ASSERT_EQ(*live, States()[run.done + (applied ? 1 : 0)]);
    }
    ASSERT_EQ(CheckRecovery({run.disk.AfterProcessCrash(), false, run.done}, GetParam()),
              OkStatus());
    ASSERT_EQ(CheckRecovery({run.disk.AfterPowerLoss(&random), true, run.done}, GetParam()),
              OkStatus());
  }
  EXPECT_GT(failures, 20);
  fmt::print("swept {} calls; {} runs ended in an error\n", n, failures);
}

// The crash test must notice when any kind of sync is left out.
class MissingSync : public testing::TestWithParam<std::pair<const char*, const char*>> {};

INSTANTIATE_TEST_SUITE_P(
    Of, MissingSync,
    testing::Values(std::pair("LogSegment", R"(sync data/log/\d+\.log)"),
                    std::pair("LogDirectory", "sync directory data/log"),
                    std::pair("SyncedFile", "sync data/log/synced.tmp"),
                    std::pair("RecoveryFile", "sync data/recovery.tmp"),
                    std::pair("DataDirectory", "sync directory data"),
                    std::pair("PointPart", "sync data/point-.*safetensors"),
                    std::pair("PointDirectory", R"(sync directory data/point-\d+)"),
                    std::pair("LoadedPart", "sync data/load-.*safetensors"),
                    std::pair("LoadDirectory", R"(sync directory data/load-\d+)"),
                    std::pair("TableFile", R"(sync data/live/.*\.sst)"),
                    std::pair("SavePart", "sync save/part-.*"),
                    std::pair("Attachment", "sync save/attachment-.*"),
                    std::pair("Manifest", "sync save/manifest-.*"),
                    std::pair("SaveDirectory", "sync directory save")),
    [](const auto& info) { return info.param.first; });

TEST_P(MissingSync, IsCaught) {
  const std::regex skipped(GetParam().second);
  const auto skip = [&](const Call& call) {
    return std::regex_match(fmt::format("{} {}", call.name, call.path.native()), skipped);
  };
  const std::set<Crash> crashes = CrashAtEveryCall(Durability::kSync, skip, Seed());
  std::vector<Crash> shuffled(crashes.begin(), crashes.end());
  std::ranges::shuffle(shuffled, std::mt19937_64(Seed()));
  EXPECT_TRUE(std::ranges::any_of(
      shuffled, [](const Crash& crash) { return !CheckRecovery(crash, Durability::kSync).ok(); }));
}

class SickDisk : public DiskFaults {
 protected:
  // Breaks the disk, and pushes new keys until that fails. Checks that reads still work, repairs
  // the disk, and pushes again.
  void ExpectRecovery(const std::function<Fault(const Call&)>& sickness, std::string_view cause) {
    const TempDir dir;
    FaultyDisk disk(dir.path());
    const LargeScaleKV::Options options{dir / "data", 16 * kMiB, GetParam()};
    auto store = Must(Engine::Open(options, {.files = disk.files(), .max_resident_rows = 100}));
    const SparseVariable emb = Must(store->CreateSparse("emb", PlainSgd(256)));
    size_t rows = 0;
    const auto push = [&] {
      Status status = emb.Push(KeyRange(rows, 100), Floats(25'600, 1));
      if (status.ok() || MessageOf(status).find("was applied") != std::string_view::npos)
        rows += 100;
      return status;
    };
    for (int episode = 0; episode < 2; ++episode) {
      for (int i = 0; i < 10; ++i) Must(push());
      disk.Intercept(sickness);
      Status status;
      ASSERT_TRUE(Eventually([&] { return !(status = push()).ok(); }));
      EXPECT_THAT(std::string(MessageOf(status)), testing::HasSubstr(cause));
      EXPECT_FALSE(store->SaveAll(dir / "save").ok() && store->MakeRecoveryPoint().ok());
      EXPECT_EQ(Must(emb.Size()), rows);
      EXPECT_TRUE(Pull(*store, "emb", KeyRange(0, rows)) == Floats(rows * 256, -1));
      disk.Intercept([](const Call&) { return Fault::kNone; });
      // A pass that failed just before the repair may not be reported yet, and can fail one write.
      for (int i = 0, failures = 0; i < 10; ++i) {
        status = push();
        if (status.ok()) continue;
        EXPECT_THAT(std::string(MessageOf(status)), testing::HasSubstr("cannot spill"));
        ASSERT_EQ(++failures, 1) << status;
      }
    }
    for (int i = 0; i < 10; ++i) Must(push());
    if (GetParam() == Durability::kNone) Must(store->Close());
    const TempDir copy;
    WriteImage(disk.AfterProcessCrash(), copy.path());
    const auto reopened = Must(LargeScaleKV::Open({.dir = copy / "data"}));
    EXPECT_EQ(Must(reopened->Size("emb")), rows);
    EXPECT_TRUE(Pull(*reopened, "emb", KeyRange(0, rows)) == Floats(rows * 256, -1));
  }
};

INSTANTIATE_TEST_SUITE_P(With, SickDisk,
                         testing::Values(Durability::kSync, Durability::kLog, Durability::kNone),
                         LevelName);

TEST_P(SickDisk, WritesResumeWhenThereIsRoom) {
  ExpectRecovery([](const Call& call) { return call.takes_space ? Fault::kNoSpace : Fault::kNone; },
                 "No space left");
}

TEST_P(SickDisk, WritesResumeWhenOnlySpillingHadNoRoom) {
  ExpectRecovery(
      [](const Call& call) {
        return call.takes_space && call.path.extension() == ".sst" ? Fault::kNoSpace : Fault::kNone;
      },
      "No space left");
}

TEST_P(SickDisk, WritesResumeAfterWriteErrors) {
  ExpectRecovery(
      [](const Call& call) { return call.name == "append" ? Fault::kIoError : Fault::kNone; },
      "Input/output error");
}

TEST_P(SickDisk, WritesResumeAfterFailedSyncs) {
  ExpectRecovery(
      [](const Call& call) { return call.name == "sync" ? Fault::kIoError : Fault::kNone; },
      "Input/output error");
}

}  // namespace
}  // namespace sparsekv
