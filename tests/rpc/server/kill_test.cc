// Kills servers at random moments while clients keep writing, and checks that no write is lost or
// repeated.
#include <thread>

#include "engine/state/stopped_store.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

constexpr uint32_t kDim = 8;
constexpr Key kKeys = 3000;

// Two servers that spill and make recovery points all the time.
class Kills : public testing::TestWithParam<const char*> {
 protected:
  // Every other client goes without shared memory.
  std::unique_ptr<Client> Connect() {
    return Must(Client::Connect(
        addresses_, {.timeout = std::chrono::minutes(2), .shared_memory = clients_++ % 2 == 0}));
  }

  // Runs work(0) ... work(workers - 1) over and over, with saves on another thread, until the kills
  // are done.
  void KillUnder(size_t workers, const std::function<void(size_t)>& work) {
    std::atomic<bool> killing = true;
    std::atomic<uint64_t> progress = 0;
    auto load = std::async(std::launch::async, InThreads, workers + 1, [&](size_t thread) {
      if (thread == workers) return SaveWhile(killing);
      for (; killing; ++progress) work(thread);
    });
    const std::shared_ptr<void> on_exit(nullptr, [&](void*) { killing = false; });
    std::mt19937_64 random(Seed());
    const auto random_moment = [&](int most_ms) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % most_ms * 1000));
    };
    for (size_t round = 0; round < Rounds(8, 200); ++round) {
      const uint64_t before = progress;
      EXPECT_TRUE(Eventually([&] { return progress > before + workers; })) << "round " << round;
      if (HasFailure()) break;
      random_moment(300);
      ServerProcess& victim = servers_[random() % 2];
      victim.Kill();
      while (random() % 3 == 0) {
        victim.Launch();
        random_moment(100);
        victim.Kill();
      }
      victim.Start();
    }
    killing = false;
    load.get();
    fmt::print("{} pushes; {} saves done and {} cut short\n", progress.load(), saves_,
               broken_saves_);
  }

  // A kill may end a save, and must never damage the last one.
  void SaveWhile(const std::atomic<bool>& killing) {
    const auto client = Connect();
    while (killing) {
      const Status status = client->SaveAll("save", {.incremental = saves_ % 2 == 0}).status();
      EXPECT_TRUE(status.ok() || absl::IsAborted(status)) << status;
      ++(status.ok() ? saves_ : broken_saves_);
      if (saves_ != 0) ImageOfSave(dir_ / "save");
    }
    Must(client->SaveAll("save"));
    EXPECT_EQ(Must(Files().List(dir_ / "save")).size(),
              Must(Verify(Files(), dir_ / "save", [](uint64_t) {})).files)
        << "stray files";
  }

  TempDir dir_;
  ServerGroup servers_{dir_.path(),
                       2,
                       {"--memory", "32MiB", "--durability", GetParam(), "--test-resident-rows",
                        "300", "--test-log-bytes", "200000"}};
  const std::string addresses_ = servers_.addresses();
  std::atomic<size_t> clients_ = 0;
  size_t saves_ = 0;
  size_t broken_saves_ = 0;
};

INSTANTIATE_TEST_SUITE_P(With, Kills, testing::Values("log", "sync"),
                         [](const auto& info) { return info.param; });

Keys RandomKeys(std::mt19937_64& random) {
  Keys keys(1 + random() % 200);
  for (Key& key : keys) key = random() % kKeys;
  return keys;
}

TEST_P(Kills, LoseNoPushAndDoubleNone) {
  struct Pusher {
    std::unique_ptr<Client> client;
    std::mt19937_64 random;
    Floats expected = Floats(kKeys * kDim);
  };
  std::vector<Pusher> pushers;
  pushers.reserve(4);
  for (uint64_t i = 0; i < 4; ++i) pushers.push_back({Connect(), std::mt19937_64(Seed() + i)});
  Must(pushers[0].client->CreateSparse("emb", PlainSgd(kDim)));
  KillUnder(pushers.size(), [&](size_t index) {
    Pusher& pusher = pushers[index];
    const Keys keys = RandomKeys(pusher.random);
    Must(SparseVariable(*pusher.client, "emb").Push(keys, Floats(keys.size() * kDim, 1)));
    for (size_t i = 0; i < keys.size() * kDim; ++i)
      --pusher.expected[keys[i / kDim] * kDim + i % kDim];
  });
  Floats expected(kKeys * kDim);
  for (const Pusher& pusher : pushers)
    std::ranges::transform(expected, pusher.expected, expected.begin(), std::plus());
  EXPECT_EQ(Pull(*pushers[0].client, "emb", KeyRange(0, kKeys)), expected);
  servers_.Stop();
}

TEST_P(Kills, LeaveAdamBitIdentical) {
  const auto client = Connect();
  const auto undisturbed = Must(LargeScaleKV::Open({}));
  const std::array<Store*, 2> stores{client.get(), undisturbed.get()};
  for (Store* store : stores)
    Must(store->CreateSparse("emb", {.dim = kDim, .optimizer = Adam{0.01}}));
  std::mt19937_64 random(Seed());
  KillUnder(1, [&](size_t) {
    const Keys keys = RandomKeys(random);
    const Floats gradients = RandomFloats(random, keys.size() * kDim);
    const bool erase = random() % 10 == 0;
    for (Store* store : stores) {
      const SparseVariable emb(*store, "emb");
      Must(erase ? emb.Erase(keys) : emb.Push(keys, gradients));
    }
  });
  EXPECT_EQ(Image(*client), Image(*undisturbed));
  servers_.Stop();
}

TEST_P(Kills, LeaveAdmissionExpiryAndRoundingBitIdentical) {
  const auto client = Connect();
  const auto undisturbed = Must(LargeScaleKV::Open({}));
  const std::array<Store*, 2> stores{client.get(), undisturbed.get()};
  for (Store* store : stores) {
    Must(store->CreateSparse("counted", EveryFeature(kDim)));
    Must(store->CreateSparse("drawn", {.dim = kDim,
                                       .optimizer = SGD{0.01, 0.9},
                                       .dtype = DType::kFloat16,
                                       .admission = Probability{0.3},
                                       .expiry = Idle{3}}));
  }
  std::mt19937_64 random(Seed());
  int64_t calls = 0;
  KillUnder(1, [&](size_t) {
    const char* name = random() % 2 == 0 ? "counted" : "drawn";
    const Keys keys = RandomKeys(random);
    const Floats values = RandomFloats(random, keys.size() * kDim);
    const int64_t turn = ++calls % 15;
    const int64_t day = 1 + calls / 60;
    for (Store* store : stores) {
      const SparseVariable variable(*store, name);
      Status status = turn == 0  ? variable.Shrink({day}).status()
                      : turn < 3 ? variable.Add(keys, values)
                                 : variable.Push(keys, values);
      while (turn == 0 && absl::IsAborted(status)) status = variable.Shrink({day}).status();
      Must(status);
    }
  });
  EXPECT_EQ(Image(*client), Image(*undisturbed));
  const StoreStats stats = Must(client->Stats());
  EXPECT_GT(stats.variables[0].clock + stats.variables[1].clock, 0);
  servers_.Stop();
}

}  // namespace
}  // namespace sparsekv
